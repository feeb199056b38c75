import pytest

from tritoncore import Server

pytest.importorskip("torch")


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """load(files, *config_lines), in this process: a host takes seconds to import torch."""
    from tests.pytorch_backend.saving import Loader

    repository = tmp_path_factory.mktemp("models")
    here = {"pytorch": {"tritoncore.process": "server"}}
    settings = {"model_control_mode": "explicit", "backend_config": here, "cpu_budget": 2}
    with Server(repository, **settings) as server:
        yield Loader(server, repository)
