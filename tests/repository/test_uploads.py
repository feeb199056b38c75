"""What a client may send in a load request, and repository agents."""

import hashlib
import json
import tempfile

import pytest

from tests.repository.harness import adder, pipeline
from tests.support.repository import parameter
from tests.support.waiting import wait_until
from tritoncore.backend import Code, ServingError

TENSOR = {"data_type": "TYPE_INT32", "dims": [1]}


def config(**fields):
    tensors = {"input": [{"name": "IN", **TENSOR}], "output": [{"name": "OUT", **TENSOR}]}
    return json.dumps({"backend": "adder", **tensors, **fields})


def parameters(**values):
    return {"parameters": {key: {"string_value": value} for key, value in values.items()}}


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    folder = tmp_path / "scratch"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def test_upload_is_replaced_used_as_a_step_and_deleted(serve, models, scratch):
    server = serve()
    server.load("sent", config(), {"1/amount": b"1"})
    server.load("sent", config(), {"1/amount": b"2"})
    server.load("sent", config(), {"1/amount": b"2"})
    assert server.backend.events.count("load sent+2") == 1
    pipeline(models, "whole", "sent", "sent")
    server.load("whole")
    assert server.infer("whole") == 4
    server.unload("sent")
    wait_until(lambda: not any(scratch.iterdir()))


@pytest.mark.parametrize(
    "path", ["../out", "1/../../../out", "ABSOLUTE", "1\\..\\..\\out", "a\0", ""]
)
def test_uploaded_path_cannot_leave_its_folder(serve, scratch, path):
    path = path.replace("ABSOLUTE", str(scratch / "out"))
    with pytest.raises(ServingError, match="stays inside"):
        serve().load("sent", config(), {"1/amount": b"1", path: b"x"})
    assert not any(scratch.iterdir())


@pytest.mark.parametrize("name", ["../outside", "..", ".", "", "a/b", "a\0", "x" * 300, "\ud800"])
@pytest.mark.parametrize("files", [None, {"1/amount": b"1"}])
def test_model_name_cannot_leave_the_repository(serve, models, name, files):
    adder(models.parent, "outside", 1)
    with pytest.raises(ServingError, match="not a model name"):
        serve().load(name, config(), files)


@pytest.mark.parametrize(
    "fields",
    [
        {"output": [{"name": "OUT", **TENSOR, "label_filename": "../labels"}]},
        {"default_model_filename": "../../other/1/amount"},
        {"backend": "../elsewhere"},
        {"model_operations": {"op_library_filename": ["libops.so"]}},
        parameters(EXECUTION_ENV_PATH="/elsewhere/env"),
        parameters(EXECUTION_ENV_PATH="$$TRITON_MODEL_DIRECTORY/../env"),
        parameters(TRITON_BATCH_STRATEGY_PATH="/elsewhere/rule.py"),
    ],
)
def test_config_from_a_client_cannot_point_outside(serve, models, fields):
    adder(models, "m", 1)
    (models / "labels").write_text("secret")
    with pytest.raises(ServingError, match=r"folder|not the name of a backend") as refusal:
        serve().load("m", config(**fields))
    assert refusal.value.code is Code.INVALID_ARGUMENT


def test_client_may_repeat_a_path_that_the_operator_set(serve, models):
    adder(models, "m", 1, parameter("EXECUTION_ENV_PATH", "/opt/env"))
    server = serve()
    override = config(**parameters(EXECUTION_ENV_PATH="/opt/env"))
    server.load("m", override)
    assert server.infer("m") == 1
    files = {"1/amount": b"1", "config.pbtxt": (models / "m/config.pbtxt").read_bytes()}
    with pytest.raises(ServingError, match="EXECUTION_ENV_PATH"):
        server.load("m", override, files)


def test_uploads_can_be_turned_off_and_need_a_config(serve):
    with pytest.raises(ServingError, match="--allow-model-upload"):
        serve(allow_model_upload=False).load("sent", config(), {"1/amount": b"1"})
    with pytest.raises(ServingError, match="'config'"):
        serve().load("sent", None, {"1/amount": b"1"})


def agent(name, key, value):
    given = f'parameters {{ key: "{key}" value: "{value}" }}'
    return f'model_repository_agents {{ agents {{ name: "{name}" {given} }} }}'


@pytest.mark.parametrize("algorithm", ["MD5", "SHA256"])
def test_checksum_agent(serve, models, algorithm):
    check = agent("checksum", f"{algorithm}:1/amount", hashlib.new(algorithm, b"1").hexdigest())
    adder(models, "m", 1, check)
    server = serve(load_model=["m"])
    adder(models, "m", 2, check)
    with pytest.raises(ServingError, match="checksum of '1/amount'"):
        server.load("m")
    assert server.infer("m") == 1


REVERSER = """
import shutil, tempfile
from contextlib import contextmanager
from pathlib import Path
from tritoncore.backend import hookimpl

API_VERSION = 1

@hookimpl
@contextmanager
def tritoncore_repository_agent(directory, parameters):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(directory, folder, dirs_exist_ok=True)
        file = Path(folder, parameters["file"])
        file.write_text(file.read_text()[::-1])
        yield folder
"""


def test_agent_from_an_entry_point_may_transform_the_files(serve, models, tmp_path, monkeypatch):
    info = tmp_path / "site/reverser-0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: reverser\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[tritoncore.repository_agents]\nreverse = reverser\n")
    (info.parent / "reverser.py").write_text(REVERSER)
    monkeypatch.syspath_prepend(info.parent)
    adder(models, "m", 123, agent("reverse", "file", "1/amount"))
    adder(models, "other", 1, agent("absent", "a", "b"))
    server = serve(load_model=["m"])
    assert server.infer("m") == 321
    server.unload("m")
    wait_until(lambda: not server.backend.folders["m"].exists())
    with pytest.raises(ServingError, match="installed agents are: checksum, reverse"):
        server.load("other")
