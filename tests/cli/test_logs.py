import json
import logging
import re

import pytest

from tritoncore import logs
from tritoncore.errors import ServingError

logger = logging.getLogger("tritoncore.model.echo")


@pytest.fixture
def lines(tmp_path, monkeypatch):
    """Starts logging to a file, and returns what reads it."""
    root, path = logging.getLogger(), tmp_path / "log"
    monkeypatch.setattr(logs, "_settings", logs.LogSettings())
    logs.start_logging(logs.LogSettings(log_file=str(path)))
    handler = root.handlers[-1]
    yield lambda: path.read_text().splitlines()
    root.removeHandler(handler)
    handler.close()
    logging.captureWarnings(False)
    logging.getLogger("tritoncore").setLevel(logging.NOTSET)


@pytest.mark.parametrize(
    ("name", "head"),
    [("default", r"W\d{4} \d\d:\d\d:\d\d\.\d{6}"), ("ISO8601", r"\d{4}-\d\d-\d\dT[\d:]{8}Z W")],
)
def test_tritons_formats(lines, name, head):
    logs.update_log_settings({"log_format": name})
    logger.warning("100% é")
    assert re.fullmatch(rf"{head} \d+ test_logs.py:\d+\] \[echo\] 100% é", *lines())


def test_text_cannot_pass_for_a_record_or_drive_a_terminal(lines, monkeypatch, caplog):
    # pytest would keep the lone surrogate for its report, which it then cannot send or print.
    monkeypatch.setattr(type(caplog.handler), "emit", lambda *_: None)
    logger.info("a\nE0101 forged\r\x1b[2J\u2028\udcff")
    assert lines()[1:] == [r"    E0101 forged\r\x1b[2J\u2028\udcff"]


def test_json_keeps_a_record_on_one_line(lines):
    logs.update_log_settings({"log_format": "json"})
    logger.error('a\n"b"')
    record = json.loads(*lines())
    assert (record["level"], record["model"], record["message"]) == ("ERROR", "echo", 'a\n"b"')


def test_each_level_has_its_own_switch(lines):
    logger.debug("hidden")
    logs.update_log_settings({"log_verbose_level": 1, "log_info": False, "log_error": False})
    for level in ("debug", "info", "warning", "error"):
        getattr(logger, level)(level)
    assert [line.split()[-1] for line in lines()] == ["debug", "warning"]


def test_rotated_file_is_reopened(lines, tmp_path):
    (tmp_path / "log").rename(tmp_path / "log.1")
    logger.info("after")
    assert lines()[0].endswith("after")


@pytest.mark.parametrize(
    "change",
    [
        {"log_file": "elsewhere"},
        {"log_error": 1},
        {"log_verbose_level": -1},
        {"log_verbose_level": True},
        {"log_format": ["json"]},
        {"log_colour": True},
    ],
)
def test_bad_change_is_refused_whole(lines, change):
    before = logs.get_log_settings()
    with pytest.raises(ServingError, match=next(iter(change))):
        logs.update_log_settings({"log_info": False} | change)
    assert logs.update_log_settings(before) == logs.get_log_settings() == before
