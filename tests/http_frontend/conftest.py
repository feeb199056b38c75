import pytest

from tests.http_frontend.models import write_repository


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return write_repository(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def transport():
    return "direct"


@pytest.fixture(scope="module")
def server(request, repository, launch_for_module, transport):
    """Started with the test module's FLAGS."""
    flags = "--allow-grpc=false", f"--http-transport={transport}", *request.module.FLAGS
    return launch_for_module(repository, *flags)
