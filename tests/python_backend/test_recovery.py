"""Workers that die, hang or outstay their server."""

import asyncio
import os
import signal
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import tritonclient.http as httpclient
from tritonclient.utils import InferenceServerException

from tests.python_backend import kit
from tests.python_backend.lab import DECOUPLED, SIGNATURE, Lab, model_files, numbers, refused
from tests.support.repository import parameter, write_model
from tests.support.waiting import is_gone, wait_until
from tritoncore import Code

TIMEOUT = parameter("tritoncore.execute_timeout_secs", "0.3")


def fragile():
    def initialize(self, args):
        if kit.is_open("broken"):
            raise OSError("the disk is gone")
        if kit.is_open("slow"):
            kit.wait_at("initialize")

    def execute(self, requests):
        way = requests[0].request_id()
        if way:
            kit.wait_at("die")
        if way == "exit":
            os._exit(7)
        if way:
            os.kill(os.getpid(), signal.Signals[way])
            time.sleep(60)
        return [kit.reply(os.getpid())]

    return initialize, execute


def test_a_worker_outlives_sigterm_but_its_forked_children_do_not(lab):
    def execute(self, requests):
        os.kill(os.getpid(), signal.SIGTERM)
        if (child := os.fork()) == 0:
            os.kill(os.getpid(), signal.SIGTERM)
            os._exit(0)
        return [kit.reply(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))]

    assert list(lab.load(execute)(0)) == [-signal.SIGTERM]


def test_each_kind_of_death_is_named_and_the_worker_is_replaced(lab, caplog):
    model = lab.load(*fragile())
    model.open("die")
    pids = set(model(0))
    for way, words in [
        ("exit", "exited with code 7"),
        ("SIGUSR1", "SIGUSR1"),
        ("SIGKILL", "SIGKILL"),
    ]:
        with refused(model.name, words, code=Code.INTERNAL):
            model(0, id=way)
        pids.update(model(0))
    assert len(pids) == 4


def test_a_native_crash_logs_the_python_stack(lab, caplog):
    def execute(self, requests):
        import ctypes
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)

    with refused("SIGSEGV"):
        lab.load(execute)(0)
    assert any("model.py" in line and "in execute" in line for line in caplog.messages)


def test_requests_wait_for_the_new_worker_while_the_model_is_not_ready(lab):
    model = lab.load(*fragile())
    doomed = model.submit(0, id="SIGKILL")
    (old,) = model.wait_for("die")
    queued = model.submit(0)
    wait_until(lambda: model.pending() == 1)
    model.open("slow")
    model.open("die")
    with refused("SIGKILL"):
        doomed.result()
    (new,) = model.wait_for("initialize")
    late = model.submit(0)
    wait_until(lambda: model.pending() == 2)
    assert not model.is_ready()
    model.open("initialize")
    assert queued.result() == late.result() == [int(new)]
    assert model.is_ready() and is_gone(old)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's report of unread data")
@pytest.mark.parametrize("policy", ["", DECOUPLED], ids=["ordinary", "decoupled"])
def test_a_batch_that_a_dying_worker_never_read_goes_to_the_next(lab, policy):
    def execute(self, requests):
        requests[0].get_response_sender().send(kit.reply(os.getpid()), kit.FINAL)

    def ask():
        return int(next(model.stream(0))[0])

    model = lab.load(execute, policy)
    worker = psutil.Process(ask())
    worker.suspend()
    wait_until(lambda: worker.status() == psutil.STATUS_STOPPED)
    call = lab.pool.submit(ask)
    time.sleep(0.2)
    worker.kill()
    assert call.result() != worker.pid


def test_a_worker_that_cannot_come_back_fails_the_queue(lab):
    model = lab.load(*fragile())
    model.open("broken")
    model.open("die")
    with refused("SIGKILL"):
        model(0, id="SIGKILL")
    with refused("the disk is gone", code=Code.UNAVAILABLE):
        model(0)
    assert not model.is_ready()


def test_death_fails_open_streams_after_what_they_had_sent(lab):
    def execute(self, requests):
        sender = requests[0].get_response_sender()
        self.kept = [*getattr(self, "kept", []), sender]
        sender.send(kit.reply(*range(10_000)))
        if len(self.kept) == 2:
            os._exit(3)

    model = lab.load(execute, DECOUPLED)
    streams = model.stream(0), model.stream(0)
    firsts = [next(stream) for stream in streams]
    for stream, first in zip(streams, firsts, strict=True):
        with refused("exited with code 3"):
            next(stream)
        assert first.tolist() == list(range(10_000))


def test_death_ends_the_sequences_whose_state_it_took(lab):
    model = lab.load(*fragile(), "sequence_batching { oldest { max_candidate_sequences: 2 } }")
    (pid,) = model(0, sequence_id=1, sequence_start=True)
    psutil.Process(pid).kill()
    wait_until(lambda: is_gone(pid) and not model.is_ready())
    with refused("sequence"):
        model(0, sequence_id=1)
    assert model(0, sequence_id=2, sequence_start=True, sequence_end=True) != [pid]


def test_death_during_initialize_fails_the_load(lab):
    def initialize(self, args):
        print("no licence file", file=sys.stderr)
        os._exit(9)

    with refused("exited with code 9", "initialize", "no licence file"):
        lab.load(initialize)


def test_a_stuck_initialize_is_shown_and_fails_the_load_or_the_restart(tmp_path, caplog):
    limit = parameter("tritoncore.initialize_timeout_secs", "5")
    with Lab(tmp_path, backend_config={"python": {"restart-attempts": "1"}}) as lab:
        stuck, model = lab.write(*fragile(), limit), lab.load(*fragile(), limit)
        for gate in ("slow", "die"):
            stuck.open(gate)
            model.open(gate)
        loading = lab.pool.submit(lab.server.load_model, stuck.name)
        with refused("SIGKILL"):
            model(0, id="SIGKILL")
        with refused("initialize_timeout_secs", code=Code.UNAVAILABLE):
            model(0)
        with refused("initialize ran past its timeout of 5 s"):
            loading.result()
        assert all(map(is_gone, stuck.notes("initialize") + model.notes("initialize")))
    assert any("model.py" in line and "in initialize" in line for line in caplog.messages)


def plain_hang():
    def execute(self, requests):
        while kit.first(requests[0]):
            time.sleep(1)
        return [kit.reply(0)]

    return execute


def async_hang():
    async def execute(self, requests):
        while kit.first(requests[0]):
            await asyncio.sleep(1)
        return [kit.reply(0)]

    return execute


@pytest.mark.parametrize("hang", [plain_hang, async_hang])
def test_a_stuck_execute_is_shown_and_its_worker_replaced(lab, caplog, hang):
    model = lab.load(hang(), parameter("tritoncore.execute_timeout_secs", "1"))
    with refused("timeout of 1 s"):
        model(1)
    assert any("model.py" in line and "in execute" in line for line in caplog.messages)
    assert model(0) == [0]


def abandon(lab, model):
    async def start_and_leave():
        call = asyncio.create_task(lab.server.infer_async(model.name, numbers(1)))
        await asyncio.to_thread(model.wait_for, "running")
        call.cancel()

    asyncio.run(start_and_leave())


def deaf():
    def execute(self, requests):
        if kit.first(requests[0]):
            kit.wait_at("running")
        return [kit.reply(os.getpid())]

    return execute


@pytest.mark.parametrize("cure", ["it ends", "a load"])
def test_a_run_that_long_outlasts_its_callers_is_shown_and_not_ready(
    lab, caplog, monkeypatch, cure
):
    monkeypatch.setattr("tritoncore_python.instance.STUCK_SECS", 0.1)
    model = lab.load(deaf())
    pid = model(0)
    abandon(lab, model)
    wait_until(lambda: not model.is_ready())
    wait_until(lambda: any("model.py" in line and "in execute" in line for line in caplog.messages))
    if cure == "a load":
        lab.server.load_model(model.name)
    else:
        model.open("running")
    wait_until(model.is_ready)
    assert (model(0) == pid) == (cure == "it ends")


def test_with_a_stop_timeout_such_a_run_loses_its_worker(lab):
    model = lab.load(deaf(), parameter("tritoncore.stop_timeout_secs", "0.1"))
    pid = model(0)
    abandon(lab, model)
    assert model(0) != pid


def test_by_default_restarts_go_on_until_the_outage_is_over(tmp_path, monkeypatch):
    def initialize(self, args):
        kit.note("starts")
        if kit.is_open("outage"):
            raise OSError("the database is away")

    monkeypatch.setattr("tritoncore.ipc.instance._LONGEST_DELAY_SECS", 0.01)
    with Lab(tmp_path) as lab:
        model = lab.load(initialize, deaf())
        model.open("outage")
        psutil.Process(*model(0)).kill()
        model.wait_for("starts", 9)
        with refused("the database is away", code=Code.UNAVAILABLE):
            model(0)
        (model.folder / "outage.gate").unlink()
        wait_until(model.is_ready)
        assert not is_gone(*model(0))


@pytest.mark.parametrize("is_async", [False, True])
def test_system_exit_fails_the_batch_like_any_exception(lab, is_async):
    def execute(self, requests):
        if kit.first(requests[0]):
            raise SystemExit("bad image")
        return [kit.reply(os.getpid())]

    files = model_files(execute)
    files["model.py"] = files["model.py"].replace(
        "def execute", "async " * is_async + "def execute"
    )
    model = lab.load(files=files)
    pid = model(0)
    with refused("SystemExit: bad image"):
        model(1)
    assert model(0) == pid


def test_waiting_for_a_reader_does_not_count_toward_the_timeout(lab):
    def execute(self, requests):
        sender = requests[0].get_response_sender()
        for number in range(40):
            sender.send(kit.reply(number), kit.FINAL if number == 39 else 0)

    stream = lab.load(execute, DECOUPLED, TIMEOUT).stream(0)
    next(stream)
    time.sleep(1)
    assert len(list(stream)) == 39


def test_is_ready_decides_readiness_but_stops_no_request(lab):
    def is_ready(self):
        return kit.is_open("ready")

    def execute(self, requests):
        return [kit.reply(1)]

    model = lab.load(is_ready, execute)
    assert (model.is_ready(), model(0)) == (False, [1])
    model.open("ready")
    wait_until(model.is_ready)


def test_unloading_finalizes_and_waits_for_neither_threads_nor_a_stuck_finalize(tmp_path):
    def initialize(self, args):
        threading.Thread(target=time.sleep, args=[600]).start()

    def execute(self, requests):
        return [kit.reply(os.getpid())]

    def finalize(self):
        kit.wait_at("finalize")

    with Lab(tmp_path, backend_config={"python": {"stub-timeout-seconds": "1"}}) as lab:
        models = [lab.load(initialize, execute, finalize) for _ in range(2)]
        models[0].open("finalize")
    for model in models:
        assert is_gone(*model.notes("finalize"))


def test_no_process_outlives_a_killed_server(launch, tmp_path):
    def initialize(self, args):
        import ctypes
        import subprocess

        kit.note("pids", os.getpid())
        kit.note("pids", subprocess.Popen(["sleep", "600"]).pid)
        if sys.platform == "linux":
            ctypes.PyDLL(None).sleep(600)  # Holds the GIL, so no thread of the worker can act.
        time.sleep(600)

    files = model_files(initialize)
    folder = write_model(tmp_path, "stuck", 'backend: "python"', *SIGNATURE, files=files)
    notes = folder / "1" / "pids.notes"
    server = launch(tmp_path, until=None)
    wait_until(lambda: notes.exists() and len(notes.read_text().split()) == 2)
    server.process.kill()
    wait_until(lambda: all(map(is_gone, notes.read_text().split())), timeout=20)


WITHOUT_LINUX = """
import fcntl, mmap, os
del os.memfd_create, os.waitid, fcntl.F_SETSIG, mmap.MADV_REMOVE
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere every test takes these paths")
def test_the_portable_fallbacks_carry_tensors_replace_a_worker_and_end_it(launch, tmp_path):
    def execute(self, requests):
        if requests[0].request_id():
            os._exit(5)
        kit.note("pids", os.getpid())
        return [kit.answer(kit.given(requests[0]) + 1)]

    def infer(**options):
        given = httpclient.InferInput("X", sent.shape, "INT64").set_data_from_numpy(sent)
        return client.infer("m", [given], **options).as_numpy("Y")

    (tmp_path / "sitecustomize.py").write_text(WITHOUT_LINUX)
    files = model_files(execute)
    folder = write_model(tmp_path / "models", "m", 'backend: "python"', *SIGNATURE, files=files)
    server = launch(tmp_path / "models", env={"PYTHONPATH": str(tmp_path)})
    sent = np.arange(1 << 20)
    with httpclient.InferenceServerClient(server.http) as client:
        for _ in range(3):
            np.testing.assert_array_equal(infer(), sent + 1)
        with pytest.raises(InferenceServerException, match="exited with code 5"):
            infer(request_id="die")
        np.testing.assert_array_equal(infer(), sent + 1)
    worker = int((folder / "1" / "pids.notes").read_text().split()[-1])
    assert not any("memfd" in each.path for each in psutil.Process(worker).memory_maps())
    server.process.kill()
    wait_until(lambda: is_gone(worker))
