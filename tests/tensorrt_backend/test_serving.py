"""The backend on a real server, over the double and the stand-in driver, under both majors."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.devices.standin import FAST, SLOW, compile_library
from tests.support.repository import gives, parameter, takes
from tests.support.waiting import wait_until
from tests.tensorrt_backend.flow_cases import *  # noqa: F403
from tests.tensorrt_backend.flow_cases import PLACES, follow_sequence, load_stateful
from tests.tensorrt_backend.plans import (
    GRAPHS,
    TensorRtSession,
    driver_with_tensorrt,
    onnx_graph,
    plan,
    reshaping_plan,
    rows,
)
from tritoncore.backend import DTYPES


@pytest.fixture(scope="module", params=[pytest.param(10, marks=pytest.mark.slow), 11])
def running(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tensorrt")
    (folder / "plugin.c").write_text("void getCreators(void) {}")
    compile_library(folder / "plugin.c", folder / "fancy.so")
    driver = driver_with_tensorrt(folder, request.param, STANDIN_SLOW_MS="100")
    flag = f"--backend-config=tensorrt,plugins={folder / 'fancy.so'}"
    with TensorRtSession(folder, driver, flag) as session:
        session.major = request.param
        yield session
    assert driver.faults() == []


@pytest.fixture
def server(running):
    with running.case():
        yield running


def test_the_config_is_completed_from_the_plan(server):
    name = server.load_plan(plan())
    config = server.config(name)
    assert (config["max_batch_size"], "dynamic_batching" in config) == (8, True)
    assert [(t["name"], t["data_type"], t["dims"]) for t in config["input"] + config["output"]] == [
        ("X", "TYPE_FP32", [3]),
        ("Y", "TYPE_FP32", [3]),
    ]
    for count in (1, 8, 3, 3):
        server.doubles(name, rows(count))


@pytest.mark.parametrize("gpus", ["", "gpus: [0, 1]"])
def test_two_instances_on_each_of_two_cards(server, gpus):
    group = f"instance_group {{ count: 2 kind: KIND_GPU {gpus} }}"
    name = server.load_plan(plan(shape=(1, 3)), group)
    assert server.config(name)["instance_group"][0]["gpus"] == [0, 1]
    assert server.seen("engine 0", "engine 1", "strategy STATIC") == (1, 1, 4)

    def both_have_worked():
        list(clients.map(lambda number: server.doubles(name, rows(1) + number), range(40)))
        return all(server.seen("kernel 0", "kernel 1"))

    with ThreadPoolExecutor(8) as clients:
        wait_until(both_have_worked, "work on both cards")
    fast, slow = server.seen("kernel 0", "kernel 1")
    assert fast > slow
    for uuid, count in ((FAST, fast), (SLOW, slow)):
        assert server.process.metric("nv_inference_exec_count", model=name, gpu_uuid=uuid) == count


def test_each_card_gets_the_plan_for_its_compute_capability(server):
    files = {"ampere.plan": plan(label="ampere"), "model.plan": plan(label="other")}
    server.load(
        'backend: "tensorrt" cc_model_filenames { key: "8.6" value: "ampere.plan" }', files=files
    )
    assert server.seen("plan ampere 0", "plan other 1", "engine 0", "engine 1") == (1, 1, 1, 1)


def test_a_batch_takes_the_nearest_profile_of_its_instance(server):
    content = plan(profiles=[(1, 1, 16), (1, 2, 4), (3, 7, 8)])
    name = server.load_plan(content, 'instance_group { gpus: 0 profile: ["1", "2"] }')
    assert server.config(name)["max_batch_size"] == 8
    for count in (1, 4, 5):
        server.doubles(name, rows(count))
    assert server.seen("profile 0", "profile 1", "profile 2") == (0, 2, 1)


def test_a_shape_outside_the_profiles_fails_only_its_request(server):
    name = server.load_plan(plan(shape=(-1, -1)))
    with server.refused("profile 0", "from [1, 1] to [8, 8], not [2, 9]"):
        server.infer(name, X=rows(2, 9))
    server.doubles(name, rows(2, 8))


def test_buffers_are_reused(server):
    name = server.load_plan(plan())
    for _ in range(30):
        server.doubles(name, rows(2))
    assert max(server.seen("allocation 0", "allocation pinned")) <= 4


@pytest.mark.parametrize(
    ("type", "dtype"), [("HALF", "f2"), ("INT64", "i8"), ("BOOL", "?"), ("BF16", DTYPES["BF16"])]
)
def test_other_datatypes(server, type, dtype):
    values = rows(2).astype(dtype)
    answer = server.infer(server.load_plan(plan("copy", type=type)), X=values)
    np.testing.assert_array_equal(answer["Y"], values, strict=True)


def test_shape_tensors(server):
    name = server.load_plan(reshaping_plan())
    assert [t["is_shape_tensor"] for t in server.config(name)["output"]] == [False, True]
    for shape in ([3, 2], [1, 6]):
        answer = server.infer(name, X=rows(2), TO=np.array(shape))
        np.testing.assert_array_equal(answer["Y"], rows(2).reshape(shape))
        assert answer["WAS"].tolist() == [2, 3]
    with server.refused("reshape changes the volume"):
        server.infer(name, X=rows(2), TO=np.array([8, 8]))
    with server.refused("input 'TO'", "not [9, 1]"):
        server.infer(name, X=rows(3), TO=np.array([9, 1]))


def test_a_shape_output_never_lands_in_another_requests_memory(server):
    name = server.load_plan(reshaping_plan())
    for number in range(12):
        values = rows(number % 3 + 1, number % 4 + 1)
        answer = server.infer(name, X=values, TO=np.array(values.shape[::-1]))
        np.testing.assert_array_equal(answer["Y"], values.reshape(values.shape[::-1]), strict=True)
        assert tuple(answer["WAS"]) == values.shape


def test_a_complete_config_gets_a_batcher_unless_it_names_a_scheduler(server):
    complete = "max_batch_size: 8", takes("X", "FP32", [3]), gives("Y", "FP32", [3])
    assert "dynamic_batching" in server.config(server.load_plan(plan(), *complete))
    named = server.load_plan(plan(), *complete, "sequence_batching {}")
    assert "dynamic_batching" not in server.config(named)


@pytest.mark.parametrize(
    ("shape", "limit", "dims", "counts"),
    [
        ((8, 3), "max_batch_size: 8", [3], (8, 3, 1)),
        ((1, 3), "", [3], (1,)),
        ((-1, 3), "", [-1], (2,)),
    ],
)
def test_configs_that_say_less_than_the_plan_fixes(server, shape, limit, dims, counts):
    name = server.load_plan(plan(shape=shape), limit, takes("X", "FP32", dims))
    for count in counts:
        server.doubles(name, rows(count))
    with server.refused("'X'"):
        server.infer(name, X=rows(1, 4))


def test_a_batched_shape_tensor_starts_with_the_batch_size(server):
    name = server.load_plan(
        reshaping_plan(),
        "max_batch_size: 4",
        takes("X", "FP32", [-1]),
        takes("TO", "INT64", [1], "is_shape_tensor: true"),
        gives("Y", "FP32", [-1]),
    )
    answer = server.infer(name, X=rows(1), TO=np.array([[3]]))
    np.testing.assert_array_equal(answer["Y"], rows(1))


def test_graphs_serve_every_batch_size(server):
    name = server.load_plan(plan(), GRAPHS, "dynamic_batching { preferred_batch_size: 4 }")
    for count in (8, 1, 4, 3, 6):
        server.doubles(name, rows(count))
    assert server.seen("graph launch", "strategy USER_MANAGED") == (5, 1 + 3)


def test_a_graph_spec_covers_its_own_shapes(server):
    shape = 'input { key: "X" value { dim: 5 } }'
    spec = f"graph_spec {{ batch_size: 4 {shape} graph_lower_bound {{ batch_size: 3 {shape} }} }}"
    name = server.load_plan(
        plan(shape=(-1, -1)), f"optimization {{ cuda {{ graphs: true {spec} }} }}"
    )
    for values, launches in [(rows(4, 5), 1), (rows(3, 5), 2), (rows(2, 5), 2), (rows(4, 4), 2)]:
        server.doubles(name, values)
        assert server.seen("graph launch") == (launches,)


def test_a_failed_capture_falls_back_with_a_warning(server):
    server.doubles(server.load_plan(plan(uncapturable=True), GRAPHS), rows(2))
    assert server.seen("graph launch") == (0,)
    assert "not permitted while capturing" in server.process.log()


def test_stream_and_context_options(server):
    name = server.load_plan(
        plan(),
        "optimization { priority: PRIORITY_MAX cuda { busy_wait_events: true }",
        "input_pinned_memory { enable: false } output_pinned_memory { enable: false } }",
        parameter("execution_context_allocation_strategy", "ON_PROFILE_CHANGE"),
    )
    server.doubles(name, rows(2))
    assert server.seen("stream -5", "strategy ON_PROFILE_CHANGE", "allocation pinned") == (16, 1, 0)


def test_plugin_libraries_are_registered(server):
    server.doubles(server.load_plan(plan(plugin="fancy")), rows(1))


@pytest.mark.parametrize(("second", "across"), [(0, 0), (1, 1)])
def test_a_tensor_stays_on_the_gpus_between_ensemble_steps(server, second, across):
    steps = [server.load_plan(plan(), f"instance_group {{ gpus: {gpu} }}") for gpu in (0, second)]
    name = server.load_chain(*steps)
    np.testing.assert_array_equal(server.infer(name, X=rows(2))["Y"], 4 * rows(2))
    # It is copied within its GPU out of one host, and into the next.
    assert server.seen("copy up", "copy across", "copy down") == (1, 2 + across, 1)


def test_an_ensemble_that_has_settled_allocates_and_maps_nothing(server):
    name = server.load_chain(*(server.load_plan(plan()) for _ in range(2)))
    costs = "allocation 0", "allocation pinned", "free", "mapping", "unmapping", "device-wide wait"

    def is_settled():
        before = server.seen(*costs)
        for count in [1, 4, 2, 3] * 5:
            np.testing.assert_array_equal(server.infer(name, X=rows(count))["Y"], 4 * rows(count))
        return server.seen(*costs) == before

    wait_until(is_settled, "twenty requests that cost nothing")


def test_a_step_downloads_for_a_reader_on_the_cpu(server):
    script = "def execute(batch): batch.run(lambda inputs: {'Y': -inputs['X']})"
    config = "max_batch_size: 4", takes("X", "FP32", [3]), gives("Y", "FP32", [3])
    negate = server.load('backend: "scripted"', *config, files={"script.py": script})
    name = server.load_chain(server.load_plan(plan()), negate)
    np.testing.assert_array_equal(server.infer(name, X=rows(2))["Y"], -2 * rows(2))
    assert server.seen("copy up", "copy across", "copy down") == (1, 0, 1)


@pytest.mark.parametrize("place", PLACES)
def test_a_sequences_state_stays_on_the_gpu(server, place):
    name = load_stateful(server, "", parameter("tritoncore.process", place))
    follow_sequence(server, name, 1, steps=10)
    # X goes up and Y comes down at each step, and the initial state goes up once.
    assert server.seen("copy up", "copy down") == (11, 10)


@pytest.mark.parametrize(
    ("content", "config", "words"),
    [
        (plan(version="8.6.1"), "", ["expecting library version 8.6.1", "rebuild it"]),
        ("rubbish", "", ["model.plan", "magic tag"]),
        (plan(plugin="absent"), "", ["cannot find the plugin absent"]),
        (plan(host_code=True), "", ["host code is not allowed"]),
        (plan(format="CHW4"), "", ["'X'", "CHW4"]),
        (plan(type="FP8"), "", ["'X'", "FP8"]),
        (plan(), "max_batch_size: 9", ["max_batch_size is 9", "at most [8]"]),
        (plan(), takes("X", "INT32", [3]), ["'X'", "INT32"]),
        (plan(), takes("X", "FP32", [3], "is_shape_tensor: true"), ["not a shape tensor"]),
        (plan(), 'instance_group { profile: "1" }', ["profile '1'", "0 to 0"]),
        (
            plan(profiles=[(1, 1, 2)] * 2, broken_profile=1),
            'instance_group { profile: "1" }',
            ["could not select profile 1", "cannot be selected"],
        ),
        (plan(), "instance_group { kind: KIND_CPU }", ["only KIND_GPU"]),
        (plan(), "instance_group { gpus: 2 }", ["GPU 2", FAST, SLOW]),
        (plan(), 'default_model_filename: "other.plan"', ["other.plan"]),
        (plan(), parameter("enable_multi_device", "true"), ["enable_multi_device"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_a_bad_model_gets_a_plain_error(server, content, config, words):
    with server.refused(*words):
        server.load_plan(content, config)


class TestBuildingFromOnnx:
    def load(self, server, graph, *config):
        return server.load_plan(graph, *config, filename="model.onnx")

    def test_plans_are_cached_by_content_options_and_gpu(self, server):
        for graph, config, builds in [
            (onnx_graph(), "max_batch_size: 5", (1, 0)),
            (onnx_graph(), "max_batch_size: 5", (1, 0)),
            (onnx_graph(), "max_batch_size: 5 instance_group { gpus: [0, 1] }", (1, 1)),
            (onnx_graph(), "max_batch_size: 6", (2, 1)),
            (onnx_graph(("n", 3)), "max_batch_size: 6", (3, 1)),
        ]:
            server.doubles(self.load(server, graph, config), rows(5))
            assert server.seen("build 0", "build 1") == builds

    def test_one_plan_is_built_at_a_time_and_only_once(self, server):
        graphs = [onnx_graph((size, 7)) for size in (1, 2, 3, 3)]
        with ThreadPoolExecutor(4) as clients:
            list(clients.map(lambda graph: self.load(server, graph), graphs))
        assert server.seen("build 0") == (3,)

    def test_a_damaged_plan_is_built_again(self, server):
        self.load(server, onnx_graph((2, 3)))
        for path in server.folder.glob("cache/tritoncore/tensorrt/*.plan"):
            path.write_bytes(b"cut short")
        server.doubles(self.load(server, onnx_graph((2, 3))), rows(2))
        assert server.seen("build 0") == (2,)

    def test_variable_sizes_need_their_bounds(self, server):
        graph = onnx_graph(("rows", "width"))
        with server.refused("'X'", "max_shapes"):
            self.load(server, graph)
        with server.refused("cannot range"):
            self.load(server, graph, parameter("max_shapes", "X:2"))
        with server.refused("['Z']"):
            self.load(server, graph, parameter("max_shapes", "Z:2x7"))
        workspace = parameter("max_workspace_size_bytes", 4096)
        name = self.load(server, graph, parameter("max_shapes", "X:2x7"), workspace)
        server.doubles(name, rows(2, 7))
        assert server.seen("limit WORKSPACE 4096") == (1,)

    def test_a_precision_is_honoured_or_refused(self, server):
        half = parameter("precision_mode", "FP16")
        if server.major == 10:
            self.load(server, onnx_graph(), half)
            assert server.seen("flag FP16") == (1,)
        else:
            with server.refused("no precision_mode FP16"):
                self.load(server, onnx_graph(), half)

    def test_the_parsers_reason_is_passed_on(self, server):
        with server.refused("no importer for Mul"):
            self.load(server, onnx_graph(operator="Mul"))


def test_one_instance_copies_both_ways_while_it_computes(tmp_path):
    driver = driver_with_tensorrt(tmp_path, STANDIN_STAGE_US="50000")
    with TensorRtSession(tmp_path, driver) as server, ThreadPoolExecutor(6) as clients:
        name = server.load_plan(plan(shape=(1, 3)))

        def all_three_were_at_work():
            list(clients.map(lambda number: server.doubles(name, rows(1) + number), range(12)))
            spans = [line.split()[1:] for line in driver.events() if line.startswith("timed")]
            return any(
                len({engine for engine, start, end in spans if int(start) <= moment < int(end)})
                == 3
                for moment in (int(start) for _, start, _ in spans)
            )

        wait_until(all_three_were_at_work, "an upload, a kernel and a download at once")
        ups, kernels, downs = server.seen("copy up", "kernel 0", "copy down")
        assert ups == kernels == downs
        assert server.seen("device-wide wait", "strategy STATIC") == (0, 1)
        assert max(server.seen("allocation 0", "allocation pinned")) <= 1 + 2 * 3
    assert driver.faults() == []


@pytest.mark.parametrize(("allowed", "times"), [("true", 1), ("false", 0)])
def test_peer_access_is_enabled_once_for_a_pair_of_gpus(tmp_path, allowed, times):
    flag = f"--enable-peer-access={allowed}"
    with TensorRtSession(tmp_path, driver_with_tensorrt(tmp_path), flag) as server:
        steps = [server.load_plan(plan(), f"instance_group {{ gpus: {gpu} }}") for gpu in (0, 1)]
        name = server.load_chain(*steps)
        for _ in range(2):
            np.testing.assert_array_equal(server.infer(name, X=rows(2))["Y"], 4 * rows(2))
        assert server.seen("peer access 0 1", "peer access 1 0") == (times, times)


def test_a_pool_of_no_bytes_reaches_the_hosts(tmp_path):
    flags = "--pinned-memory-pool-byte-size=0", "--cuda-memory-pool-byte-size=0:0"
    with TensorRtSession(tmp_path, driver_with_tensorrt(tmp_path), *flags) as server:
        name = server.load_chain(*[server.load_plan(plan())] * 2)
        for _ in range(3):
            np.testing.assert_array_equal(server.infer(name, X=rows(2))["Y"], 4 * rows(2))
        assert server.seen("allocation pinned", "mapping", "unmapping") == (0, 6, 6)


def test_an_unused_gpu_gets_no_context_and_a_sticky_error_costs_only_its_host(tmp_path):
    driver = driver_with_tensorrt(tmp_path)
    with TensorRtSession(tmp_path, driver) as server:
        name = server.load_plan(plan("positives", shape=(-1,)), "instance_group { gpus: 1 }")
        assert server.infer(name, X=np.float32([1]))["Y"].tolist() == [1]
        assert server.seen("context 0", "context 1") == (0, 1)
        with server.refused("CUDA_ERROR_ILLEGAL_ADDRESS"):
            server.infer(name, X=np.float32([666]))
        assert server.infer(name, X=np.float32([2]))["Y"].tolist() == [2]
        assert server.seen("context 0", "context 1") == (0, 2)

        in_server = parameter("tritoncore.process", "server")
        name = server.load_plan(plan("positives", shape=(-1,)), in_server)
        with server.refused("CUDA_ERROR_ILLEGAL_ADDRESS"):
            server.infer(name, X=np.float32([666]))
        wait_until(lambda: not server.process.request("GET", "/v2/health/live").ok, "not live")


@pytest.mark.parametrize(
    ("variables", "words"),
    [({"CUDA_VISIBLE_DEVICES": ""}, "no GPU is available"), ({}, "TensorRT cannot be imported")],
)
def test_a_missing_gpu_or_library_costs_only_that_model(tmp_path, variables, words):
    driver = driver_with_tensorrt(tmp_path, **variables)
    (tmp_path / "tensorrt.py").write_text("raise ImportError('libnvinfer.so.11 is missing')")
    driver.env["PYTHONPATH"] = str(tmp_path)
    with TensorRtSession(tmp_path, driver) as server:
        with server.refused(words):
            server.load_plan(plan())
        name = server.load(
            'backend: "scripted"', takes("IN", "FP32", [1]), gives("OUT", "FP32", [1])
        )
        assert server.infer(name, IN=np.float32([7]))["OUT"].tolist() == [7]
