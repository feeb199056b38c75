import os

import pytest

from tests.support import waiting

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """Test files run side by side, and torch's threads spin while they wait for each other."""
    import torch

    torch.set_num_threads(1)


@pytest.fixture(scope="module")
def serve(launch_for_module, tmp_path_factory):
    """serve(*sources and flags, beside=repository). Each model's process has torch to import."""

    def start(*arguments, beside=None):
        repository = beside or tmp_path_factory.mktemp("models")
        server = launch_for_module(repository, *arguments, until="live")
        waiting.wait_until(
            lambda: server.process.poll() is not None or "Started HTTPService" in server.log(),
            timeout=170,
        )
        assert server.process.poll() is None, server.log()
        return server

    return start
