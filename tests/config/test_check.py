import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from tests.support.repository import gives, parameter, takes, write_model
from tritoncore.cli import main

PYTHON = ('backend: "python"', takes("x", "FP32", [-1, 3]), gives("y", "FP32", [-1, 3]))
# Shows whether the check ran a model's code.
SCRIPT = """\
from pathlib import Path

Path(__file__).with_name("ran").touch()


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        config.add_input({"name": "late", "data_type": "TYPE_FP32", "dims": [1]})
        return config

    def execute(self, requests):
        pass
"""


def write_onnx(repository, name, *config, **options):
    x, y = (helper.make_tensor_value_info(each, TensorProto.FLOAT, ["n", 3]) for each in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "relu", [x], [y])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    files = {"model.onnx": model.SerializeToString()}
    return write_model(repository, name, *config, files=files, **options)


def write_ensemble(repository, name, step, version=-1, datatype="FP32"):
    return write_model(
        repository,
        name,
        takes("x", datatype, [-1, 3]),
        gives("y", "FP32", [-1, 3]),
        f'ensemble_scheduling {{ step {{ model_name: "{step}" model_version: {version}',
        'input_map { key: "x" value: "x" }',
        'output_map { key: "y" value: "y" } } }',
    )


@pytest.fixture
def check(capsys):
    def check(*arguments):
        status = main(["check", "--json", "--print-config", *map(str, arguments)])
        report = json.loads(capsys.readouterr().out)
        assert (status, report["ok"]) == ((1, False) if report["errors"] else (0, True))
        return {model["name"]: model for model in report["models"]}

    return check


def only_problem(model):
    (problem,) = model["problems"]
    return problem["severity"], problem["line"], problem["message"]


def test_text_report(config_file, capsys):
    config_file.write_text('backend: "python"\nmax_bach_size: 8\n')
    assert main(["check", str(config_file)]) == 1
    assert capsys.readouterr().out.splitlines() == [
        f"{config_file}:2: error: ModelConfig has no field 'max_bach_size'",
        "    2 | max_bach_size: 8",
        "    fix: did you mean 'max_batch_size'?",
        f"{config_file}: failed",
        "1 model, 1 error, 0 warnings",
    ]


def test_printed_config_is_a_config(tmp_path, capsys, parse):
    assert main(["check", "--print-config", str(write_onnx(tmp_path, "relu"))]) == 0
    config = parse(capsys.readouterr().out)
    assert (config.name, config.backend, config.max_batch_size) == ("relu", "onnxruntime", 4)
    assert [(tensor.name, tensor.dims) for tensor in config.input] == [("x", [3])]
    assert config.instance_group[0].count > 0


@pytest.mark.parametrize(
    "text",
    [
        "max_batch_size: 8",
        'name: "any" platform: "pytorch_libtorch" instance_group { kind: KIND_GPU gpus: [ 7 ] }',
        'name: "a.b" output { name: "y" label_filename: "absent.txt" }',
    ],
)
def test_a_lone_config_is_judged_alone(tmp_path, check, text):
    (tmp_path / "draft.txt").write_text(text)
    (model,) = check(tmp_path / "draft.txt").values()
    assert (model["problems"], model["complete"]) == ([], False)


def test_every_problem_of_every_model_is_reported(tmp_path, check):
    write_onnx(tmp_path, "sound")
    write_onnx(tmp_path, "wrong_type", takes("x", "INT64", [3]))
    write_onnx(tmp_path, "no_version", 'backend: "onnxruntime"', versions=())
    write_model(tmp_path, "no_file", *PYTHON, files={"main.py": ""})
    write_model(tmp_path, "bad_script", *PYTHON, files={"model.py": "\ndef execute(:\n"})
    write_model(tmp_path, "openvino", 'backend: "openvino"', files={"model.xml": ""})
    write_onnx(
        tmp_path,
        "several",
        'name: "other"',
        "max_batch_size: -1",
        gives("y", "FP32", [3], 'label_filename: "labels.txt"'),
    )
    (tmp_path / ".git").mkdir()

    models = check(tmp_path)
    assert models.pop("sound")["problems"] == []
    assert [problem["line"] for problem in models.pop("several")["problems"]] == [1, 2, 3]
    assert models["bad_script"]["problems"][0]["file"] == str(tmp_path / "bad_script/1/model.py")
    assert all(model["problems"][0]["fix"] for model in models.values())
    assert {name: only_problem(model)[1:] for name, model in models.items()} == {
        "wrong_type": (1, "input 'x' is TYPE_INT64 in the config, but TYPE_FP32 in the model"),
        "no_version": (None, "its folder has no version"),
        "no_file": (None, "version 1 has no model.py; it holds main.py"),
        "bad_script": (2, "invalid syntax"),
        "openvino": (1, "the backend 'openvino' is not installed"),
    }


def test_names_that_the_server_would_ignore_are_warned_about(tmp_path, check):
    folder = write_onnx(tmp_path, "relu")
    (folder / "v2").mkdir()
    (folder / "config.pbtxt.txt").touch()
    model = check(folder)["relu"]
    fixes = [problem["fix"] for problem in model["problems"]]
    assert (model["ok"], fixes) == (True, ["rename it to config.pbtxt", "rename it to 2"])


def test_a_models_code_runs_only_when_asked(tmp_path, check):
    folder = write_model(tmp_path, "script", *PYTHON, files={"model.py": SCRIPT})
    assert check(folder)["script"]["complete"] is False
    assert not (folder / "1/ran").exists()
    model = check(folder, "--open-models")["script"]
    assert [tensor["name"] for tensor in model["config"]["input"]] == ["x", "late"]


@pytest.mark.parametrize(
    ("script", "cause"),
    [("import nosuchmodule", "No module named 'nosuchmodule'"), ("1 / 0", "ZeroDivisionError")],
)
def test_opening_a_model_imports_it(tmp_path, check, script, cause):
    plain = f"{script}\nclass TritonPythonModel:\n    def execute(self, requests): pass\n"
    write_model(tmp_path, "step", *PYTHON, files={"model.py": plain})
    write_ensemble(tmp_path, "whole", "step")
    models = check(tmp_path, "--open-models")
    assert cause in only_problem(models["step"])[2]
    assert not models["whole"]["ok"]


def test_missing_external_weights_are_named(tmp_path, check):
    file = write_onnx(tmp_path, "m") / "1/model.onnx"
    model = onnx.load(file)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(3, np.float32), "w"))
    onnx.save(model, file, save_as_external_data=True, location="weights.bin", size_threshold=0)
    assert check(tmp_path)["m"]["ok"]
    file.with_name("weights.bin").unlink()
    assert "weights.bin" in only_problem(check(tmp_path)["m"])[2]


def test_ensembles_are_checked_against_their_steps(tmp_path, check):
    write_onnx(tmp_path, "relu", versions=(1, 2))
    write_ensemble(tmp_path, "sound", "relu", version=2)
    write_ensemble(tmp_path, "nested", "sound")
    write_ensemble(tmp_path, "misspelt", "rellu")
    write_ensemble(tmp_path, "old", "relu", version=1)
    write_ensemble(tmp_path, "mistyped", "relu", datatype="FP16")
    write_ensemble(tmp_path, "ping", "pong")
    write_ensemble(tmp_path, "pong", "ping")

    models = check(tmp_path)
    assert models["sound"]["problems"] == models["nested"]["problems"] == []
    assert only_problem(models["misspelt"])[2] == "step 1 ('rellu') is not in the repository"
    assert only_problem(models["old"])[2].endswith("version 1, but the model serves [2]")
    assert only_problem(models["mistyped"])[:2] == ("error", 4)
    assert only_problem(models["ping"])[2] == "it contains itself: ping -> pong -> ping"
    assert check(tmp_path / "mistyped") == {"mistyped": models["mistyped"]}


def test_steps_may_be_in_another_repository(tmp_path, check):
    write_onnx(tmp_path / "a", "relu")
    folder = write_ensemble(tmp_path / "b", "pipeline", "relu")
    assert check(tmp_path / "a", tmp_path / "b")["pipeline"]["problems"] == []
    assert only_problem(check(folder)["pipeline"])[0] == "warning"


def test_a_model_may_be_named_by_a_number_or_be_the_working_folder(tmp_path, check, monkeypatch):
    monkeypatch.chdir(write_onnx(tmp_path, "7"))
    assert check(tmp_path)["7"]["ok"]
    assert check(".")["7"]["ok"]


def test_paths_with_nothing_to_check(tmp_path, check, capsys):
    assert only_problem(check(tmp_path)[tmp_path.name])[2] == "this folder holds no model"
    with pytest.raises(SystemExit, match="2"):
        main(["check", str(tmp_path / "absent")])
    assert "there is no file or folder" in capsys.readouterr().err


def test_an_ensemble_fails_with_its_steps_at_any_depth(tmp_path, check):
    write_onnx(tmp_path, "step", takes("x", "FP32", [-1, 3]), "max_batch_size: -1")
    write_ensemble(tmp_path, "inner", "step")
    write_ensemble(tmp_path, "a_whole", "inner")
    assert only_problem(check(tmp_path)["inner"])[2] == "its step 'step' has errors"
    for path in (tmp_path, tmp_path / "a_whole"):
        assert only_problem(check(path)["a_whole"])[2] == "its step 'inner' has errors"


def test_a_written_zero_survives_printing_in_any_locale(tmp_path, parse):
    folder = write_onnx(tmp_path, "relu", "max_batch_size: 0", parameter("note", "café"))
    command = [sys.executable, "-m", "tritoncore", "check", "--print-config", folder]
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    config = parse(subprocess.check_output(command, env=os.environ | locale))
    assert config.parameters["note"].string_value == "café"
    assert (config.HasField("max_batch_size"), config.max_batch_size) == (True, 0)
    assert (config.input[0].dims, config.HasField("dynamic_batching")) == ([-1, 3], False)
