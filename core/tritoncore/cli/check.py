"""`tritoncore check`: report what would stop a model from loading, without serving it."""

import argparse
import json
import os
from pathlib import Path

from google.protobuf import text_format

from tritoncore.cli.check_config import Checked, check_lone_config
from tritoncore.config import Problem, Severity, config_to_dict
from tritoncore.config.problems import printable
from tritoncore.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="+",
        type=_existing_path,
        metavar="PATH",
        help="A repository, one model's folder, or a config file under any name",
    )
    parser.add_argument(
        "--print-config", action="store_true", help="Also print each completed config"
    )
    parser.add_argument("--json", action="store_true", help="Print the report as JSON")
    parser.add_argument(
        "--open-models",
        action="store_true",
        help="Let every backend complete its models' configs, which imports each model.py. "
        "Without this, only ONNX files are opened",
    )
    parser.add_argument(
        "--model-config-name", default="", metavar="NAME", help="As for `tritoncore serve`"
    )
    parser.add_argument(
        "--backend-directory",
        default=Settings().backend_directory,
        metavar="PATH",
        help="As for `tritoncore serve`",
    )


def run(options: argparse.Namespace) -> int:
    """1 if there is an error. Warnings alone give 0."""
    results = [check_lone_config(path) for path in options.paths if not path.is_dir()]
    if folders := [path for path in options.paths if path.is_dir()]:
        # This brings in the engine, which a lone config does not need.
        from tritoncore.cli.check_folders import check_folders

        settings = Settings(
            model_config_name=options.model_config_name,
            backend_directory=options.backend_directory,
        )
        results += check_folders(folders, settings, open_models=options.open_models)

    render = _as_json if options.json else _as_text
    print(render(results, options.print_config))
    return 1 if _count(results, Severity.ERROR) else 0


def _existing_path(text: str) -> Path:
    if "://" in text:
        raise argparse.ArgumentTypeError(f"{text} is not a local path; download it first")
    if not os.path.exists(text):  # noqa: PTH110 (Path.exists raises for an unreadable parent)
        raise argparse.ArgumentTypeError(f"there is no file or folder {text}")
    return Path(text)


def _count(results: list[Checked], severity: Severity) -> int:
    return sum(problem.severity == severity for result in results for problem in result.problems)


def _as_text(results: list[Checked], with_configs: bool) -> str:
    # Beside configs the report is made of comments, so that the output is itself a config.
    margin = "# " if with_configs else ""
    lines = []
    for result in results:
        report = [line for problem in result.problems for line in _problem_lines(problem)]
        report.append(printable(f"{result.path}: {'ok' if result.ok else 'failed'}"))
        lines += [margin + line for line in report]
        if with_configs and result.config is not None:
            if not result.is_complete:
                lines.append("# Its backend may add to this config when the model loads.")
            lines.append(
                text_format.MessageToString(result.config, use_short_repeated_primitives=True)
            )
    counts = {
        "model": len(results),
        "error": _count(results, Severity.ERROR),
        "warning": _count(results, Severity.WARNING),
    }
    summary = ", ".join(f"{count} {noun}{'s' * (count != 1)}" for noun, count in counts.items())
    return "\n".join([*lines, margin + summary])


def _problem_lines(problem: Problem) -> list[str]:
    lines = [f"{problem.location}: {problem.severity}: {problem.message}"]
    if problem.text:
        lines.append(f"    {problem.line} | {problem.text}")
    if problem.fix:
        lines.append(f"    fix: {problem.fix}")
    return lines


def _as_json(results: list[Checked], with_configs: bool) -> str:
    models = []
    for result in results:
        model: dict[str, object] = {"name": result.name, "path": result.path, "ok": result.ok}
        keys = "severity", "line", "text", "message", "fix", "file"
        model["problems"] = [{key: getattr(each, key) for key in keys} for each in result.problems]
        if with_configs:
            model["config"] = None if result.config is None else config_to_dict(result.config)
            model["complete"] = result.is_complete
        models.append(model)
    report = {
        "ok": all(result.ok for result in results),
        "errors": _count(results, Severity.ERROR),
        "warnings": _count(results, Severity.WARNING),
        "models": models,
    }
    return json.dumps(report, indent=2, default=str)
