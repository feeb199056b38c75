"""A model source that a third party installs."""

import sys

import pytest

from tests.repository.harness import adder
from tests.support.waiting import wait_until
from tritoncore.backend import ServingError

HUB = '''
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tritoncore import Code, ServingError

AMOUNTS = {"acme/adder": 7}
FETCHED = []
CONFIG = """
backend: "adder"
input { name: "IN" data_type: TYPE_INT32 dims: [1] }
output { name: "OUT" data_type: TYPE_INT32 dims: [1] }
"""


class HubStore:
    def __init__(self, location):
        self.location = location
        self._id = location.removeprefix("hub:")

    def names(self):
        return [self._id.replace("/", "--")]

    def has(self, name):
        return name in self.names()

    def fingerprint(self, name):
        if self._id not in AMOUNTS:
            raise ServingError(f"the hub has no {self._id}", Code.NOT_FOUND)
        return {"revision": AMOUNTS[self._id]}

    @contextmanager
    def fetch(self, name, files):
        with tempfile.TemporaryDirectory() as root:
            FETCHED.append(folder := Path(root))
            (folder / "config.pbtxt").write_text(CONFIG)
            (folder / "1").mkdir()
            (folder / "1/amount").write_text(str(files["revision"]))
            yield folder
'''


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    info = tmp_path / "site/toy_hub-0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: toy-hub\nVersion: 0\n")
    points = "[tritoncore.sources]\nhub = toy_hub:HubStore\ncracked = no_such_module:Store\n"
    (info / "entry_points.txt").write_text(points)
    (info.parent / "toy_hub.py").write_text(HUB)
    monkeypatch.syspath_prepend(info.parent)
    yield
    sys.modules.pop("toy_hub", None)


def test_a_source_serves_a_generated_model_beside_a_folder(serve, models):
    adder(models, "local", 1)
    server = serve(model_repository=[str(models), "hub:acme/adder"], load_model=["*"])
    assert (server.infer("local"), server.infer("acme--adder")) == (1, 7)

    hub = sys.modules["toy_hub"]
    server.load("acme--adder")
    assert len(hub.FETCHED) == 1
    hub.AMOUNTS["acme/adder"] = 8
    server.load("acme--adder")
    assert server.infer("acme--adder") == 8
    wait_until(lambda: [folder.exists() for folder in hub.FETCHED] == [False, True])
    server.unload("acme--adder")
    wait_until(lambda: not hub.FETCHED[1].exists())


@pytest.mark.parametrize(
    ("location", "reason"),
    [
        ("hub:acme/absent", "the hub has no acme/absent"),
        ("cracked:x", "the model source 'cracked' is installed, but importing no_such_module"),
        ("ftp://host/models", "installed model source: as, cracked, gs, .*hub, s3"),
    ],
)
def test_a_location_that_cannot_be_served_says_why(serve, location, reason):
    with pytest.raises(ServingError, match=reason):
        serve(model_repository=[location], load_model=["*"])


def test_a_folder_may_have_a_colon_in_its_name(serve, tmp_path, monkeypatch):
    adder(tmp_path / "hub:v2", "m", 3)
    monkeypatch.chdir(tmp_path)
    assert serve(model_repository=["hub:v2"], load_model=["m"]).infer("m") == 3
