import asyncio
import threading
from contextlib import ExitStack

import pytest

from tests.repository.harness import Harness


@pytest.fixture
def models(tmp_path):
    folder = tmp_path / "models"
    folder.mkdir()
    return folder


@pytest.fixture
def serve(models):
    """serve(**settings) starts an engine in this process, by default in explicit mode."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    with ExitStack() as stack:

        def start(*, wait=True, backends=None, **settings):
            defaults = {"model_repository": [str(models)], "model_control_mode": "explicit"}
            server = Harness(loop, defaults | settings, backends or {})
            stack.callback(server.stop)
            if wait:
                server.starting.result(60)
            return server

        yield start
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()
