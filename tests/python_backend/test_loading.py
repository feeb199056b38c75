"""Finding a model's code, completing its config, and the settings that its process gets."""

import json
import logging
import os

import pytest

import triton_python_backend_utils as pb
from tests.python_backend import kit
from tests.python_backend.lab import SIGNATURE, Lab, model_files, numbers, refused
from tests.support.repository import parameter, write_model
from tests.support.waiting import wait_until
from tritoncore import Server


def test_the_process_that_completes_the_config_becomes_the_instance(lab):
    @staticmethod
    def auto_complete_config(config):
        kit.note("completed", os.getpid())
        config.add_input({"name": "X", "data_type": "TYPE_INT64", "dims": [1]})
        config.add_output({"name": "Y", "data_type": "TYPE_INT64", "dims": [1]})
        config.set_model_transaction_policy({"decoupled": True})
        return config

    def execute(self, requests):
        requests[0].get_response_sender().send(kit.reply(os.getpid()), kit.FINAL)

    model = lab.load(auto_complete_config, execute, signature=())
    assert [str(y[0]) for y in model.stream(0)] == model.notes("completed")


def test_a_class_from_another_module_completes_the_config_too(lab):
    @staticmethod
    def auto_complete_config(config):
        config.set_max_batch_size(6)
        return config

    def execute(self, requests): ...

    files = model_files(auto_complete_config, execute)
    files["base.py"] = files["model.py"]
    files["model.py"] = "from . import base\nclass TritonPythonModel(base.TritonPythonModel): ..."
    assert lab.server.model_config(lab.load(files=files).name)["max_batch_size"] == 6


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (None, ["model.py does not exist"]),
        ("def broken(:", ["SyntaxError"]),
        ("import no_such_module", ["no_such_module", "model.py:1"]),
        ("class Model: ...", ["does not define the class TritonPythonModel"]),
        ("class TritonPythonModel: ...", ["no execute method"]),
        ("class TritonPythonModel:\n def auto_complete_config(c): ...", ["must return"]),
    ],
)
def test_bad_code_fails_the_load_with_its_cause(lab, source, words):
    with refused(*words):
        lab.load(files={"model.py": source} if source else None)


def test_a_bad_parameter_fails_the_load_by_name(lab):
    with refused("FORCE_CPU_ONLY_INPUT_TENSORS", "maybe"):
        lab.load(parameter("FORCE_CPU_ONLY_INPUT_TENSORS", "maybe"))


def test_no_bytecode_is_written_so_a_quick_edit_is_seen(lab, monkeypatch):
    def execute(self, requests):
        import constants.values

        return [kit.reply(constants.values.ANSWER)]

    monkeypatch.delenv("PYTHONPYCACHEPREFIX")
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    for answer in (1, 2):
        files = {"constants/values.py": f"ANSWER = {answer}"}
        model = lab.load(execute, files=files, name="edited")
        assert model(0) == [answer]
    assert not list(model.folder.parent.rglob("__pycache__"))


def test_a_model_may_use_the_grpc_client_and_multiprocessing(lab):
    source = """
import multiprocessing
import tritonclient.grpc
import triton_python_backend_utils as pb

def square(number):
    pb.Logger.log_info("from a child")
    return number * number

class TritonPythonModel:
    def execute(self, requests):
        with multiprocessing.get_context(requests[0].request_id()).Pool(1) as pool:
            return [pb.InferenceResponse([pb.Tensor("Y", pool.map(square, [2, 3]))])]
"""
    model = lab.load(files={"model.py": source})
    assert model(0, id="fork") == model(0, id="spawn") == [4, 9]


def test_a_python_based_backend_serves_each_models_own_files(tmp_path):
    def execute(self, requests):
        with open(pb.get_model_dir() + "/weights.json") as weights:  # noqa: PTH123
            return [kit.reply(*json.load(weights))]

    for folder in ("models", "backends/lookup"):
        (tmp_path / folder).mkdir(parents=True)
    for name, text in model_files(execute).items():
        (tmp_path / "backends/lookup" / name).write_text(text)
    with Lab(tmp_path / "models", backend_directory=str(tmp_path / "backends")) as lab:
        models = [lab.load(backend="lookup", files={"weights.json": f"[{n}]"}) for n in (1, 2)]
        assert [model(0) for model in models] == [[1], [2]]


def test_thread_pools_share_the_budget_unless_the_user_sized_them(tmp_path, monkeypatch, caplog):
    def execute(self, requests):
        pools = {key: value for key, value in os.environ.items() if key.endswith("_NUM_THREADS")}
        return [pb.InferenceResponse([pb.Tensor("Y", [0])], parameters=pools)]

    def pools(*config):
        seen = lab.load(execute, *config).infer(numbers(0)).parameters
        return [seen.get(f"{name}_NUM_THREADS") for name in ("OMP", "OPENBLAS", "MKL")]

    for name in ("OMP", "OPENBLAS"):
        monkeypatch.delenv(f"{name}_NUM_THREADS", raising=False)
    monkeypatch.setenv("MKL_NUM_THREADS", "3")
    settings = {"python": {"shm-default-byte-size": "1", "colour": "red"}}
    with Lab(tmp_path, cpu_budget=8, backend_config=settings) as lab:
        assert pools("instance_group { count: 2 kind: KIND_CPU }") == ["4", "4", "3"]
        monkeypatch.setenv("OMP_NUM_THREADS", "5")
        assert pools() == ["5", None, "3"]
    warnings = " ".join(r.getMessage() for r in caplog.records if r.levelno == logging.WARNING)
    assert "shm-default-byte-size has no effect" in warnings
    assert "colour has no effect" in warnings


def test_idle_pool_threads_sleep_unless_the_user_says_otherwise(lab, monkeypatch):
    def execute(self, requests):
        return [pb.InferenceResponse(parameters=dict(os.environ))]

    def waiting():
        seen = lab.load(execute).infer(numbers(0)).parameters
        return seen["OMP_WAIT_POLICY"], seen.get("OPENBLAS_THREAD_TIMEOUT")

    for name in ("OMP_WAIT_POLICY", "OPENBLAS_THREAD_TIMEOUT"):
        monkeypatch.delenv(name, raising=False)
    assert waiting() == ("PASSIVE", "4")
    monkeypatch.setenv("OMP_WAIT_POLICY", "ACTIVE")
    assert waiting() == ("ACTIVE", None)


@pytest.mark.parametrize(("names", "sleeps"), [("a", False), ("ab", True)])
def test_a_servers_only_model_keeps_its_spinning_threads(tmp_path, monkeypatch, names, sleeps):
    def execute(self, requests):
        return [kit.reply("OMP_WAIT_POLICY" in os.environ)]

    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    for name in names:
        write_model(tmp_path, name, 'backend: "python"', *SIGNATURE, files=model_files(execute))
    with Server(tmp_path) as server:
        assert server.infer("a", numbers(0)).outputs["Y"].tolist() == [sleeps]


def test_the_backends_folder_and_the_working_directory_are_last_on_the_path(tmp_path, monkeypatch):
    def execute(self, requests):
        import colorsys

        import in_backend
        import in_cwd

        return [kit.reply(in_backend.VALUE, in_cwd.VALUE, hasattr(colorsys, "VALUE"))]

    (tmp_path / "backends/python").mkdir(parents=True)
    (tmp_path / "models").mkdir()
    for value, name in enumerate(["backends/python/in_backend.py", "in_cwd.py", "colorsys.py"], 1):
        (tmp_path / name).write_text(f"VALUE = {value}")
    monkeypatch.chdir(tmp_path)
    with Lab(tmp_path / "models", backend_directory=str(tmp_path / "backends")) as lab:
        assert lab.load(execute)(0) == [1, 2, 0]


def test_a_module_that_the_standard_library_shadows_is_named(lab, caplog):
    def execute(self, requests):
        import os, statistics, helper  # noqa: E401, F401, I001

        from . import tokenize

        return [kit.reply(hasattr(statistics, "median"), tokenize.OWN, helper.OWN)]

    own = dict.fromkeys(["statistics.py", "tokenize.py", "helper.py"], "OWN = 1")
    assert lab.load(execute, files=own)(0) == [1, 1, 1]
    (warning,) = [line for line in caplog.messages if "is not what `import" in line]
    assert "1/statistics.py is not what `import statistics` gives" in warning


def test_a_progress_bar_is_logged_before_its_line_ends(lab, caplog):
    def initialize(self, args):
        print("\r\x1b[32m10%\r40%\x1b[0m", end="", flush=True)
        kit.wait_at("loaded")

    def execute(self, requests):
        return []

    model = lab.write(initialize, execute)
    loading = lab.pool.submit(lab.server.load_model, model.name)
    wait_until(lambda: "40%" in caplog.messages)
    model.open("loaded")
    loading.result()
    lab.server.unload_model(model.name)


def test_instances_that_a_lower_count_removes_are_finalized_and_may_still_call(lab):
    def initialize(self, args):
        kit.note("started", kit.result(kit.call("callee", 0).exec())[0])

    def execute(self, requests):
        return [kit.reply(7)]

    def finalize(self):
        kit.note("finalized", kit.result(kit.call("callee", 0).exec())[0])

    lab.load(execute, name="callee")
    model = lab.load(initialize, execute, finalize, "instance_group { count: 3 }")
    config = model.folder.parent / "config.pbtxt"
    config.write_text(config.read_text().replace("count: 3", "count: 1"))
    # The notes are among its files, so they leave while it is compared.
    started = (model.folder / "started.notes").rename(lab.repository.parent / "started.notes")
    lab.server.load_model(model.name)
    assert model.wait_for("finalized", 2) == ["7"] * 2
    assert started.read_text().split() == ["7"] * 3 and model.notes("started") == []
