import logging

import pytest

from tests.ipc.hosted import HostLab
from tritoncore.backend import Window


@pytest.fixture(scope="module")
def module_lab(tmp_path_factory):
    with HostLab(tmp_path_factory.mktemp("models"), stream_window=Window(4, 1 << 20)) as lab:
        yield lab


@pytest.fixture
def lab(module_lab, caplog):
    caplog.set_level(logging.INFO, "tritoncore")
    yield module_lab
    module_lab.unload_all()
    # The server's own code never raises, whatever a backend does.
    assert not [record for record in caplog.get_records("call") if record.name == "asyncio"]
