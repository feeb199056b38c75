import json
import logging
import os
import re
import sys
import threading

import pytest

from tests.support.waiting import TIMEOUT, wait_until
from tritoncore import log_writer, logs
from tritoncore.errors import ServingError

logger = logging.getLogger("tritoncore.model.echo")


@pytest.fixture
def lines(tmp_path, monkeypatch):
    """Starts logging to a file, and returns what reads it."""
    root, path = logging.getLogger(), tmp_path / "log"
    monkeypatch.setattr(logs, "_settings", logs.LogSettings())
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    monkeypatch.setattr(threading, "excepthook", threading.excepthook)
    monkeypatch.setattr(log_writer, "_FLUSH_SECS", TIMEOUT)
    handler = logs.start_logging(logs.LogSettings(log_file=str(path)))

    def read():
        handler.flush()
        return path.read_text().splitlines()

    yield read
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


def test_exceptions_that_nothing_catches_are_logged(lines):
    class Faulty:
        def __del__(self):
            raise KeyError("in a finaliser")

    Faulty()
    thread = threading.Thread(target=lambda: 1 / 0)
    thread.start()
    thread.join()
    assert {"    KeyError: 'in a finaliser'", "    ZeroDivisionError: division by zero"} <= {
        *lines()
    }


def record(text, *arguments):
    return logging.makeLogRecord({"msg": text, "args": arguments})


def test_every_record_is_written_in_order_or_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(log_writer, "MOST_WAITING_BYTES", 10_000)
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDWR)) as reader:
        writer = log_writer.LogWriter(str(pipe))
        for number in range(2000):
            writer.handle(record(f"{number:<999}"))
        assert writer.dropped > 1800
        numbers, admitted = [], 0
        while len(numbers) + admitted < 2000:
            number, *words = reader.readline().split()
            if "dropped," in words:
                admitted += int(number)
            else:
                numbers.append(int(number))
    assert (numbers, admitted) == (sorted(set(numbers)), writer.dropped)


def test_full_disk_and_bad_arguments_do_not_stop_the_writer(tmp_path):
    (log := tmp_path / "log").symlink_to("/dev/full")
    writer = log_writer.LogWriter(str(log))
    writer.handle(record("lost"))
    wait_until(lambda: writer.dropped)
    log.unlink()
    writer.handle(record("%d", "text"))
    wait_until(lambda: log.exists() and "1 log records were dropped" in log.read_text())
    assert log.read_text().startswith("cannot format '%d'")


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
