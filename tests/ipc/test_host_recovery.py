"""Hosts that crash, hang, grow or outstay their server."""

import asyncio
import os
import signal
import time

import numpy as np
import psutil
import pytest

from tests.ipc import kit
from tests.ipc.hosted import IN_SERVER, OWN, SHARED
from tests.python_backend.lab import SIGNATURE, numbers, refused
from tests.support.process import is_healthy
from tests.support.repository import parameter, write_model
from tests.support.waiting import is_gone, wait_until
from tritoncore import Code


def fragile():
    def execute(requests):
        (request,) = requests
        if request.id:
            kit.wait_at("running", unless=lambda: request.id == "polite" and request.cancelled)
        if request.id.startswith("SIG"):
            os.kill(os.getpid(), signal.Signals[request.id])
            time.sleep(60)
        request.respond(kit.values(os.getpid()))

    return execute


def abandon(lab, model, request_id):
    async def start_and_leave():
        call = asyncio.create_task(lab.server.infer_async(model.name, numbers(0), id=request_id))
        await asyncio.to_thread(model.wait_for, "running")
        call.cancel()

    asyncio.run(start_and_leave())


def test_a_crash_fails_only_what_was_executing_and_all_models_return(lab, caplog):
    culprit, busy, idle, idle_too = (lab.load(fragile()) for _ in range(4))
    apart = lab.load(fragile(), OWN)
    (old,), (apart_pid,) = idle(0), apart(0)
    running = [culprit.submit(0, id="SIGSEGV"), busy.submit(0, id="held")]
    culprit.wait_for("running"), busy.wait_for("running")
    queued = culprit.submit(0)
    wait_until(lambda: culprit.pending() == 1)
    for model in (culprit, idle):
        model.open("slow")
    culprit.open("running")

    for call in running:
        with refused("SIGSEGV", code=Code.INTERNAL):
            call.result()
    culprit.wait_for("opening"), idle.wait_for("opening")
    late = idle.submit(0)
    wait_until(lambda: idle.pending() == 1)
    assert [model.is_ready() for model in (culprit, idle, apart)] == [False, False, True]
    assert apart(0) == [apart_pid]
    for model in (culprit, idle):
        model.open("opening")

    assert late.result() == idle_too(0)
    assert len({old, *queued.result(), *busy(0), *late.result()}) == 4
    assert all(model.is_ready() for model in (culprit, busy, idle, idle_too)) and is_gone(old)
    (line,) = [line for line in caplog.messages if "while executing" in line]
    assert "SIGSEGV" in line and f"'{idle.name}'" in line.partition("it held")[2]
    executing = line.partition("it held")[0]
    assert [f"'{m.name}'" in executing for m in (culprit, busy, idle)] == [True, True, False]


def test_a_load_that_kills_its_host_fails_and_the_others_return(lab):
    neighbour, fatal = lab.load(fragile()), lab.write(fragile())
    fatal.open("fatal")
    with refused("SIGKILL"):
        lab.server.load_model(fatal.name)
    (pid,) = neighbour(0)
    assert str(pid) not in fatal.notes("opened")
    wait_until(neighbour.is_ready)


def test_a_model_keeps_trying_to_return_and_refuses_meanwhile(lab):
    model, neighbour = lab.load(fragile()), lab.load(fragile())
    model.open("broken")
    psutil.Process(*model(0)).kill()
    model.wait_for("opened", 5)
    with refused("the disk is gone", code=Code.UNAVAILABLE):
        model(0)
    assert not model.is_ready() and neighbour.is_ready()
    (model.folder / "broken.gate").unlink()
    wait_until(model.is_ready)
    assert model(0) == neighbour(0)


def test_a_model_can_be_unloaded_while_it_returns(lab):
    model = lab.load(fragile(), keep=True)
    model.open("slow")
    psutil.Process(*model(0)).kill()
    (pid,) = model.wait_for("opening")
    lab.server.unload_model(model.name)
    wait_until(lambda: is_gone(pid))


def test_a_crash_ends_the_sequences_whose_state_it_took(lab):
    model = lab.load(fragile(), "sequence_batching { oldest { max_candidate_sequences: 2 } }")
    (pid,) = model(0, sequence_id=1, sequence_start=True)
    psutil.Process(pid).kill()
    model.wait_for("opened", 2)
    with refused("sequence"):
        model(0, sequence_id=1)
    assert model(0, sequence_id=2, sequence_start=True, sequence_end=True) != [pid]


def test_a_run_that_stops_when_its_caller_leaves_keeps_its_host(lab):
    model = lab.load(fragile())
    pid = model(0)
    abandon(lab, model, "polite")
    assert model(0) == pid


def test_a_run_that_will_not_stop_is_shown_and_its_host_replaced(lab, caplog):
    model = lab.load(fragile(), parameter("tritoncore.stop_timeout_secs", "0.2"))
    pid = model(0)
    abandon(lab, model, "deaf")
    assert model(0) != pid
    assert any("script.py" in line and "in execute" in line for line in caplog.messages)
    assert any("nobody waited for did not stop in 0.2 s" in line for line in caplog.messages)


@pytest.mark.parametrize(("way", "keeps_host"), [("polite", True), ("deaf", False)])
def test_a_run_past_its_timeout_fails_and_is_stopped(lab, way, keeps_host):
    model = lab.load(fragile(), parameter("tritoncore.execute_timeout_secs", "1"))
    pid = model(0)
    with refused("timeout of 1 s"):
        model(0, id=way)
    assert (model(0) == pid) == keeps_host


def test_a_model_that_outgrows_its_memory_limit_loses_only_its_own_process(lab):
    def execute(requests):
        held = np.ones(kit.first(requests[0]) << 20, np.uint8)
        kit.wait_at("grown", unless=lambda: not held.size)
        requests[0].respond(kit.values(os.getpid()))

    limit = parameter("tritoncore.memory_limit_bytes", str(200 << 20))
    greedy, neighbour = lab.load(execute, limit), lab.load(fragile())
    before = greedy(0), neighbour(0)
    with refused("tritoncore.memory_limit_bytes"):
        greedy(250)
    assert greedy(0) != before[0] and neighbour(0) == before[1]
    for place in (SHARED, IN_SERVER):
        with refused("memory_limit_bytes", "'own'"):
            lab.load(execute, limit, place)


def test_no_host_outlives_a_killed_server(launch, tmp_path):
    write_model(tmp_path, "m", 'backend: "scripted"', OWN, *SIGNATURE)
    server = launch(tmp_path)
    (host,) = psutil.Process(server.process.pid).children()
    server.process.kill()
    wait_until(lambda: is_gone(host.pid))


def test_liveness_fails_once_the_restarts_are_used_up_and_no_load_can_follow(launch, tmp_path):
    write_model(tmp_path, "m", 'backend: "scripted"', OWN, *SIGNATURE)
    server = launch(tmp_path, "--backend-config=scripted,restart-attempts=0")
    (host,) = psutil.Process(server.process.pid).children()
    host.kill()
    wait_until(lambda: not is_healthy(server.http, "live"))
    assert "used up its restart-attempts" in server.log()
