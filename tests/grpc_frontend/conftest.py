"""Every test that takes a server runs once on each transport."""

import pytest

from tests.grpc_frontend.served import Client, write_models
from tests.support.process import ServerProcess


@pytest.fixture(scope="package", params=["direct", "aio"])
def transport(request):
    return f"--grpc-transport={request.param}"


@pytest.fixture(scope="package")
def server(transport, tmp_path_factory):
    repository = write_models(tmp_path_factory.mktemp("models"))
    flags = (
        "--allow-client-shm",
        "--model-control-mode=explicit",
        "--load-model=*",
        "--load-on-demand",
    )
    logs = tmp_path_factory.mktemp("log")
    with ServerProcess(repository, transport, *flags, log_folder=logs) as running:
        yield running
    assert running.process.returncode == 0
    assert "Traceback" not in running.log()


@pytest.fixture
def client(server):
    with Client(server) as connected:
        yield connected


@pytest.fixture
def launch_with(transport, launch, tmp_path):
    return lambda *flags, **options: launch(
        write_models(tmp_path / "models"), transport, *flags, **options
    )
