"""`tritoncore check` for the files in a model's folder."""

import ast
from pathlib import Path

from tritoncore.cli.check_config import Checked
from tritoncore.config import ModelConfig, Problem, Severity
from tritoncore.config.rules.model import named_files


def check_named_files(result: Checked, config: ModelConfig, folder: Path) -> None:
    faulty = {problem.field for problem in result.problems}
    for where, subfolder, name in named_files(config):
        if subfolder and where not in faulty and not (folder / subfolder / name).is_file():
            fix = f"put it at {folder / subfolder / name}, or correct the name"
            result.error(where, f"the file '{name}' is missing", fix)


def check_model_file(result: Checked, config: ModelConfig, directory: Path) -> bool:
    """Other backends than these three are left to say which files they need."""
    if config.backend not in ("onnxruntime", "python", "tensorrt") or config.runtime.endswith(
        ".py"
    ):
        return True
    names = [config.default_model_filename, *config.cc_model_filenames.values()]
    if config.backend == "tensorrt":
        names.append("model.onnx")  # From which a plan is built.
    if not any((directory / name).exists() for name in names):
        held = ", ".join(sorted(path.name for path in directory.iterdir())[:10]) or "nothing"
        message = f"version {directory.name} has no {names[0]}; it holds {held}"
        fix = "add or rename the file, or name it in default_model_filename"
        result.error(("default_model_filename",), message, fix)
        return False
    # An environment of its own may have a newer Python than this one.
    if config.backend == "python" and "EXECUTION_ENV_PATH" not in config.parameters:
        script = directory / names[0]
        try:
            ast.parse(script.read_bytes(), script)
        except SyntaxError as error:
            text = (error.text or "").strip()
            fix = "correct the Python"
            result.add([Problem(Severity.ERROR, error.msg, fix, script, error.lineno, text)])
            return False
    return True
