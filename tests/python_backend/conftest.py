import logging

import pytest

from tests.python_backend.lab import Lab
from tritoncore.backend import Window


@pytest.fixture(scope="module", autouse=True)
def shared_bytecode(tmp_path_factory):
    """Where packages were installed without bytecode, every worker would compile NumPy anew."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        patch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.getbasetemp() / "bytecode"))
        yield


@pytest.fixture(scope="module")
def module_lab(tmp_path_factory):
    settings = {
        "stream_window": Window(count=16, nbytes=1 << 20),
        "backend_config": {"python": {"restart-attempts": "2"}},
    }
    with Lab(tmp_path_factory.mktemp("models"), **settings) as lab:
        yield lab


@pytest.fixture
def lab(module_lab, caplog):
    caplog.set_level(logging.INFO, "tritoncore")
    yield module_lab
    module_lab.unload_all()
    # The server's own code never raises, whatever a model does.
    assert not [record for record in caplog.get_records("call") if record.name == "asyncio"]
