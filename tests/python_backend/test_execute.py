"""An ordinary model: its tensors, its mistakes, and the ways it may answer."""

import asyncio
import json
import signal
import sys
import threading

import numpy as np
import pytest

import triton_python_backend_utils as pb
from tests.python_backend import kit
from tests.python_backend.lab import numbers, refused
from tests.support.repository import gives, parameter, takes
from tests.support.waiting import wait_until
from tritoncore import Code
from tritoncore.backend import DTYPES


@pytest.fixture(scope="module")
def echo(module_lab):
    def execute(self, requests):
        def copy(tensor):
            name = tensor.name().replace("IN", "OUT", 1)
            if "BYTES" in name:
                return pb.Tensor(name, tensor.as_numpy())
            return pb.Tensor.from_dlpack(name, tensor.to_dlpack())

        return [pb.InferenceResponse([copy(t) for t in r.inputs()]) for r in requests]

    signature = [takes(f"IN_{kind}", kind, [-1, -1], "optional: true") for kind in DTYPES]
    signature += [gives(f"OUT_{kind}", kind, [-1, -1]) for kind in DTYPES]
    return module_lab.load(execute, signature=signature, keep=True)


@pytest.mark.parametrize("datatype", DTYPES)
def test_every_datatype_crosses_at_every_size(echo, datatype):
    random = np.random.default_rng(7)
    for shape in [(0, 3), (1, 1), (3, 5), (300, 257)]:
        values = random.integers(0, 100, shape)
        if datatype == "BYTES":
            array = np.array([b"\0%d\0" % v for v in values.flat], object).reshape(shape)
        else:
            array = values.astype(DTYPES[datatype])
        for sent in (array, array.T):
            got = echo.infer({f"IN_{datatype}": sent}).outputs[f"OUT_{datatype}"]
            assert (got.dtype, got.shape, got.tolist()) == (sent.dtype, sent.shape, sent.tolist())


def test_a_message_larger_than_the_socket_buffer_crosses(echo):
    blob = np.random.default_rng(1).bytes(20 << 20)
    assert echo.infer({"IN_BYTES": np.array([[blob]], object)}).outputs["OUT_BYTES"][0, 0] == blob


def test_odd_outputs_arrive_right_and_contradictions_are_warned_about_once(lab, caplog):
    def execute(self, requests):
        large = np.arange(40_000).reshape(200, 200)
        outputs = {
            "STRIDED": large[::-1, ::2],
            "SWAPPED": np.array([1, 2], ">i8"),
            "SCALAR": np.float32(2.5),
            "TEXT": np.array(["é", ""]),
            "MIXED": np.array([1, "a", b"b"], object),
            "UNDECLARED": np.zeros(1),
        }
        return [pb.InferenceResponse([pb.Tensor(*each) for each in outputs.items()])]

    signature = [
        takes("X", "INT64", [1]),
        gives("STRIDED", "INT64", [-1, 100]),
        gives("SWAPPED", "INT32", [2]),
        gives("SCALAR", "FP32", [1]),
        gives("TEXT", "BYTES", [2]),
        gives("MIXED", "BYTES", [3]),
    ]
    model = lab.load(execute, signature=signature)
    for _ in range(2):
        assert {k: v.tolist() for k, v in model.infer(numbers(0)).outputs.items()} == {
            "STRIDED": np.arange(40_000).reshape(200, 200)[::-1, ::2].tolist(),
            "SWAPPED": [1, 2],
            "SCALAR": 2.5,
            "TEXT": ["é".encode(), b""],
            "MIXED": [b"1", b"a", b"b"],
        }
    assert [line for line in caplog.messages if line.startswith("output ")] == [
        "output 'SWAPPED' is TYPE_INT64 [2], but the config says TYPE_INT32 [2]",
        "output 'SCALAR' is TYPE_FP32 [], but the config says TYPE_FP32 [1]",
        "output 'UNDECLARED' is not in the config, so it is dropped",
    ]


def test_inputs_are_writable_and_a_view_of_one_may_be_kept(lab):
    def execute(self, requests):
        array = kit.given(requests[0])
        array += 1
        self.kept = [*getattr(self, "kept", []), array[-1:]]
        return [kit.answer(np.concatenate(self.kept))]

    model = lab.load(execute)
    for value in range(6):
        sent = np.full(50_000 if value % 3 else 2, value)
        assert model.infer({"X": sent}).outputs["Y"].tolist() == list(range(1, value + 2))
        assert sent[0] == value


def test_a_request_shows_its_fields(lab):
    def execute(self, requests):
        (request,) = requests
        seen = {
            "id": request.request_id(),
            "parameters": request.parameters(),
            "timeout": request.timeout(),
            "sequence": request.correlation_id(),
            "flags": request.flags(),
            "traced": request.trace().get_context() is not None,
        }
        return [pb.InferenceResponse([pb.Tensor("Y", [0])], parameters=seen)]

    model = lab.load(execute, "sequence_batching { oldest { max_candidate_sequences: 1 } }")
    marks = {"sequence_id": "chat", "sequence_start": True, "sequence_end": True}
    seen = model.infer(numbers(0), id="é", parameters={"k": 1.5}, timeout_us=10**8, **marks)
    assert json.loads(seen.parameters.pop("parameters")) == {"k": 1.5}
    assert seen.parameters == dict(id="é", timeout=10**8, sequence="chat", flags=3, traced=False)  # noqa: C408


@pytest.fixture(scope="module")
def faulty(module_lab):
    def execute(self, requests):
        fault = json.loads(requests[0].parameters()).get("fault")
        if fault == "raise":
            raise KeyError("lone \ud800 surrogate")
        if fault == "coded":
            raise pb.TritonModelException("no such user", code=pb.TritonError.NOT_FOUND)
        if fault == "dropped sender":
            requests[0].get_response_sender()
        if fault == "only a flag":
            requests[0].get_response_sender().send(flags=kit.FINAL)
        if fault == "reschedule":
            requests[0].set_release_flags(pb.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
        if fault == "unencodable":
            return [kit.answer(np.array(["\ud800"], object))]
        wrong = {"two": [kit.reply(1)] * 2, "bare": kit.reply(1), "holes": [None]}
        return wrong.get(fault) if fault else [kit.reply(1)]

    return module_lab.load(execute, keep=True)


@pytest.mark.parametrize(
    ("fault", "words", "code"),
    [
        ("raise", ["KeyError", "surrogate", "model.py:", "in execute"], Code.INTERNAL),
        ("coded", ["no such user"], Code.NOT_FOUND),
        ("nothing", ["returned NoneType", "not a list"], Code.INTERNAL),
        ("two", ["2 responses for 1 requests"], Code.INTERNAL),
        ("bare", ["returned InferenceResponse", "not a list"], Code.INTERNAL),
        ("holes", ["returned NoneType", "not a pb_utils.InferenceResponse"], Code.INTERNAL),
        ("unencodable", ["cannot be sent"], Code.INTERNAL),
        ("dropped sender", ["dropped", "COMPLETE_FINAL"], Code.INTERNAL),
        ("only a flag", ["must send a response"], Code.INTERNAL),
        ("reschedule", ["iterative_sequence"], Code.INVALID_ARGUMENT),
    ],
)
def test_a_mistake_is_named_and_costs_one_request(faulty, fault, words, code):
    with refused(*words, code=code):
        faulty(0, parameters={"fault": fault})
    assert faulty(0) == [1]


def test_an_ordinary_model_may_answer_through_its_sender_even_later(lab):
    def execute(self, requests):
        sender = requests[0].get_response_sender()

        def later():
            kit.wait_at("later")
            sender.send(kit.reply(2), kit.FINAL)

        if kit.first(requests[0]):
            threading.Thread(target=later).start()
        else:
            sender.send(kit.reply(1))
            sender.send(flags=kit.FINAL)

    model = lab.load(execute)
    assert model(0) == [1]
    late = model.submit(1)
    model.wait_for("later")
    model.open("later")
    assert (late.result(), model(0)) == ([2], [1])


def test_an_ordinary_model_reschedules_a_request(lab):
    def execute(self, requests):
        self.turns = getattr(self, "turns", 0) + 1
        if self.turns == 3:
            return [kit.reply(self.turns)]
        requests[0].set_release_flags(pb.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
        return [None]

    assert lab.load(execute, "sequence_batching { iterative_sequence: true }")(0) == [3]


@pytest.mark.parametrize("limit", [1, 3])
def test_async_executes_overlap_up_to_their_limit(lab, limit):
    async def execute(self, requests):
        kit.note("started")
        while not kit.is_open("go"):
            await asyncio.sleep(0.005)
        return [kit.reply(kit.first(requests[0]))]

    setting = [parameter("tritoncore.max_concurrent_executes", limit)] * (limit > 1)
    model = lab.load(execute, *setting)
    calls = [model.submit(value) for value in range(5)]
    model.wait_for("started", limit)
    wait_until(lambda: model.pending() == 5 - limit)
    assert len(model.notes("started")) == limit
    model.open("go")
    assert [call.result() for call in calls] == [[value] for value in range(5)]


def test_prints_and_tracebacks_are_logged_under_the_models_name(lab, caplog):
    def execute(self, requests):
        print("100% of é", end="")
        print(" printed")
        print("a complaint", file=sys.stderr)
        pb.Logger.log_warn("logged %s")
        raise ValueError("the gasket blew")

    model = lab.load(execute)
    with refused("the gasket blew"):
        model(0)

    def lines():
        ours = [r for r in caplog.records if r.name == f"tritoncore.model.{model.name}"]
        return {(record.levelname, record.getMessage()) for record in ours}

    expected = {("INFO", "100% of é printed"), ("WARNING", "a complaint"), ("WARNING", "logged %s")}
    wait_until(lambda: expected <= lines())
    (traceback,) = [text for level, text in lines() if level == "ERROR"]
    assert 'raise ValueError("the gasket blew")' in traceback
    assert "tritoncore_worker" not in traceback


def test_a_signal_handler_may_log_in_the_middle_of_a_write(lab):
    def execute(self, requests):
        signal.signal(signal.SIGALRM, lambda *_: pb.Logger.log("tick", pb.Logger.VERBOSE + 1))
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        for _ in range(200):
            pb.Logger.log("x" * 100_000, pb.Logger.VERBOSE + 1)
        signal.setitimer(signal.ITIMER_REAL, 0)
        return [kit.reply(1)]

    assert lab.load(execute).submit(0).result(30) == [1]


def test_an_async_model_may_run_the_loop_of_initialize_on_its_own_thread(lab):
    def initialize(self, args):
        self.loop = asyncio.get_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    async def execute(self, requests):
        work = asyncio.run_coroutine_threadsafe(asyncio.sleep(0, 7), self.loop)
        return [kit.reply(await asyncio.wrap_future(work), asyncio.get_running_loop() is self.loop)]

    assert lab.load(initialize, execute)(0) == [7, False]
