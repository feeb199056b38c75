import os
import sys
from contextlib import ExitStack

import pytest

from tests.support.process import PLUGINS, ServerProcess

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.path.append(str(PLUGINS))


def pytest_configure(config):
    """The everyday tests give the same results on a machine that has a card."""
    if "not gpu" in config.option.markexpr and "STANDIN_LOG" not in os.environ:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def _launcher(tmp_path_factory):
    with ExitStack() as stack:

        def start(repository, *flags, **options):
            logs = tmp_path_factory.mktemp("log")
            return stack.enter_context(
                ServerProcess(repository, *flags, log_folder=logs, **options)
            )

        yield start


@pytest.fixture
def launch(tmp_path_factory):
    """launch(repository, *flags, until="ready", env=None) runs a server for one test."""
    yield from _launcher(tmp_path_factory)


@pytest.fixture(scope="module")
def launch_for_module(tmp_path_factory):
    yield from _launcher(tmp_path_factory)
