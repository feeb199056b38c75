import logging

import pytest

from tests.scheduling.rig import Rig


@pytest.fixture
def rig(tmp_path, caplog):
    made = Rig(tmp_path)
    yield made
    made.stop()
    # The loop survives a callback that raises, so such a fault would show only in the log.
    watched = "asyncio", "tritoncore.scheduling.mailbox"
    records = caplog.get_records("call") + caplog.get_records("teardown")
    assert not [r for r in records if r.name in watched and r.levelno >= logging.ERROR]
