import os
from functools import partial
from types import SimpleNamespace
from unittest.mock import MagicMock
from weakref import WeakSet

import numpy as np
import psutil
import pytest

from tests.batch.test_layout import Caller, layout
from tests.onnx_backend.graphs import large
from tests.support.repository import parameter
from tests.support.waiting import wait_until
from tritoncore.backend import Batch, ServingError
from tritoncore_onnx import library, pools, sessions
from tritoncore_onnx.library import ort
from tritoncore_onnx.model import OnnxModel
from tritoncore_onnx.options import CPU, CUDA, TENSORRT


def accelerator(name, kind="gpu", **options):
    entries = " ".join(f'parameters {{ key: "{k}" value: "{v}" }}' for k, v in options.items())
    return f'{kind}_execution_accelerator {{ name: "{name}" {entries} }}'


def accelerators(*entries):
    return f"optimization {{ execution_accelerators {{ {' '.join(entries)} }} }}"


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


def test_tritons_parameters_reach_the_session(load):
    options = load(
        "optimization { graph { level: -1 } }",
        parameter("execution_mode", 1),
        parameter("inter_op_thread_count", 3),
        parameter("enable_mem_arena", 0),
        parameter("enable_mem_pattern", "false"),
        parameter("session.use_device_allocator_for_initializers", 1),
        parameter("session.intra_op.allow_spinning", 1),
    ).state.options
    session = options.for_session(2)
    assert session.graph_optimization_level == ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    assert session.execution_mode == ort.ExecutionMode.ORT_PARALLEL
    assert session.inter_op_num_threads == 3
    assert not session.enable_cpu_mem_arena
    assert not session.enable_mem_pattern
    assert session.get_session_config_entry("session.use_device_allocator_for_initializers") == "1"
    assert session.get_session_config_entry("session.intra_op.allow_spinning") == "1"


def test_only_the_arenas_that_a_session_has_are_shrunk(load, instances):
    key = "memory.enable_memory_arena_shrinkage"
    both = parameter(key, "cpu;gpu:0;gpu:1")
    options = load(both).state.options
    assert options.for_run(None).get_run_config_entry(key) == "cpu:0"
    assert options.for_run(1).get_run_config_entry(key) == "cpu:0;gpu:1"

    (instance,) = instances(load(both, parameter("enable_mem_arena", 0)), 1)
    outputs, inputs = {}, {"x": np.ones((1, 2), np.float32)}
    batch = MagicMock(output_names=lambda: ["y"], run=lambda model: outputs.update(model(inputs)))
    instance.execute(batch)
    assert outputs["y"].tolist() == [[-1, -1]]


def test_a_speed_up_that_cannot_be_had_is_a_warning(load, caplog, monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: [CPU])
    options = load(accelerators(accelerator("openvino", "cpu"))).state.options
    assert options.providers(None) == [(CPU, {})]
    assert caplog.text.count("openvino accelerator has no effect") == 1


@pytest.mark.parametrize(
    ("given", "limit", "switches"),
    [
        (accelerator("cuda", enable_cuda_graph="true"), 8, [{"enable_cuda_graph": "1"}]),
        (accelerator("cuda", enable_cuda_graph=0), 8, [{}]),
        (
            accelerator("tensorrt", trt_cuda_graph_enable=1),
            1,
            [{"trt_cuda_graph_enable": "True"}, {}],
        ),
        (accelerator("tensorrt", trt_cuda_graph_enable=1), 8, [{}, {}]),
    ],
)
def test_cuda_graphs_are_passed_on_where_a_replay_is_right(load, caplog, given, limit, switches):
    options = load(accelerators(given), f"max_batch_size: {limit}").state.options
    providers = options.providers(0, cuda_graphs=options.uses_cuda_graphs())
    assert [each for _, each in providers] == [{"device_id": "0", **each} for each in switches]
    assert ("trt_cuda_graph_enable has no effect" in caplog.text) == (switches == [{}, {}])


def test_accelerators_become_providers_on_the_instances_gpu(load):
    tensorrt = accelerator(
        "tensorrt",
        precision_mode="FP16",
        max_workspace_size_bytes=1 << 32,
        int8_calibration_table_name="table",
        trt_engine_cache_enable=1,
        trt_dla_core=1,
    )
    model = load(
        accelerators(accelerator("cuda", gpu_mem_limit=2, arena_extend_strategy=1), tensorrt),
        parameter("cudnn_conv_algo_search", 1),
        parameter("gpu_mem_limit", 1),
    )
    assert model.state.options.providers(None) == [(CPU, {})]
    assert model.state.options.providers(1) == [
        (
            TENSORRT,
            {
                "device_id": "1",
                "trt_fp16_enable": "True",
                "trt_max_workspace_size": "4294967296",
                "trt_int8_calibration_table_name": "table",
                "trt_engine_cache_enable": "True",
                "trt_dla_core": "1",
            },
        ),
        (
            CUDA,
            {
                "device_id": "1",
                "cudnn_conv_algo_search": "HEURISTIC",
                "arena_extend_strategy": "kSameAsRequested",
                "gpu_mem_limit": "2",
            },
        ),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (parameter("intra_op_thread_count", -1), "intra_op_thread_count is '-1'"),
        (parameter("execution_mode", "parallel"), "execution_mode is 'parallel'"),
        (accelerators(accelerator("rocm")), "use cuda or tensorrt"),
        (accelerators(accelerator("dnnl", "cpu")), "use openvino"),
        (accelerators(accelerator("cuda", device_id=1)), "cannot set device_id"),
        (parameter("memory.enable_memory_arena_shrinkage", "ram"), "such as cpu:0"),
        (accelerators(accelerator("tensorrt", precision_mode="FP4")), "precision_mode is 'FP4'"),
        (accelerators(accelerator("tensorrt", workspace=1)), "no parameter 'workspace'"),
        ('model_operations { op_library_filename: "missing_ops.so" }', "missing_ops.so"),
        ("model_transaction_policy { decoupled: true }", "cannot be decoupled"),
    ],
)
def test_a_bad_setting_fails_the_load_by_name(load, instances, line, message):
    with pytest.raises(ServingError, match=message):
        instances(load(line), 1)


def test_settings_without_effect_are_named(load, caplog):
    lines = parameter("intra_op_num_threads", 1), parameter("owner", "search")
    load(*lines, settings={"threads": "2"})
    assert "did you mean 'intra_op_thread_count'" in caplog.text
    assert "'threads' has no effect" in caplog.text
    assert "owner" not in caplog.text


def test_a_gpu_instance_never_falls_back_to_the_cpu(load, instances):
    with pytest.raises(ServingError, match=r"CUDA provider did not load|on GPU 99"):
        instances(load(), 1, device_id=99)


def test_tensorrts_wheel_is_imported_before_its_provider_loads(load, instances, monkeypatch):
    imported = []

    def session(*_, **options):
        assert imported == ["tensorrt_libs"]
        return SimpleNamespace(get_providers=lambda: [CUDA, CPU])

    model = load(accelerators(accelerator("tensorrt")))
    monkeypatch.setattr(ort, "get_available_providers", lambda: [TENSORRT, CUDA, CPU])
    monkeypatch.setattr(ort, "InferenceSession", session)
    monkeypatch.setattr(library, "import_module", imported.append)
    monkeypatch.setattr(sessions, "preload_cuda", lambda: None)
    with pytest.raises(ServingError, match=r"TensorRT provider did not load.*pip install"):
        instances(model, 1, device_id=0)


def test_onnx_runtimes_own_fallback_is_off_and_its_answer_is_checked(load, instances, monkeypatch):
    calls = []

    def cpu_session(*_, **options):
        calls.append(options)
        return SimpleNamespace(get_providers=lambda: [CPU])

    model = load()
    monkeypatch.setattr(ort, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(ort, "InferenceSession", cpu_session)
    monkeypatch.setattr(sessions, "preload_cuda", lambda: None)
    with pytest.raises(ServingError, match="CUDA provider did not load"):
        instances(model, 1, device_id=0)
    assert calls == [{"enable_fallback": 0}]


def test_two_wheels_are_told_how_to_repair(monkeypatch):
    monkeypatch.setattr(library, "_is_installed", lambda name: True)
    assert "both installed" in library.advise_on_cuda()


@pytest.mark.parametrize("cpus", [8, 16, 64])
@pytest.mark.parametrize("count", [1, 2, 8])
def test_one_pool_spans_the_budget_whatever_the_instance_count(load, instances, cpus, count):
    model, before = load(graph=large(), cpus=cpus), thread_ids()
    opened = instances(model, count)
    pool = thread_ids() - before
    # The thread that calls a session works too.
    assert len(pool) == cpus - 1
    if hasattr(os, "sched_getaffinity"):
        assert all(os.sched_getaffinity(thread) == os.sched_getaffinity(0) for thread in pool)
    for instance in opened:
        instance.close()
    wait_until(lambda: not thread_ids() & pool, "the pool to end")


@pytest.mark.parametrize(
    ("lines", "settings"),
    [
        ([parameter("intra_op_thread_count", 3)], {"intra_op_thread_count": "5"}),
        ([], {"intra_op_thread_count": "3"}),
    ],
)
def test_a_users_thread_count_wins_and_is_for_each_instance(load, instances, lines, settings):
    model, before = load(*lines, cpus=16, settings=settings), thread_ids()
    opened = instances(model, 2)
    assert len(thread_ids() - before) == len(opened) * 2


def test_small_models_start_no_pool_and_only_a_few_large_ones_do(load, instances, monkeypatch):
    monkeypatch.setattr(pools, "_holders", WeakSet())
    monkeypatch.setattr(pools, "MOST_POOLS", 2)
    before = thread_ids()
    held = [instances(load(cpus=8), 2) for _ in range(5)]
    assert not thread_ids() - before
    held += [instances(load(graph=large(), cpus=8), 2) for _ in range(5)]
    assert len(thread_ids() - before) == 2 * 7


def test_a_model_whose_runs_are_long_takes_the_pool_of_an_idle_one(load, instances, monkeypatch):
    def run(instance):
        caller = Caller(x=np.float32([[1, 2]]))
        instance.execute(Batch([caller], layout()))
        assert caller.answers[0]["y"].tolist() == [[-1, -2]]
        return instance._sessions.has_pool

    monkeypatch.setattr(pools, "_holders", WeakSet())
    for name, value in {"MOST_POOLS": 1, "_LONG_RUN_SECS": 0, "_IDLE_SECS": 0}.items():
        monkeypatch.setattr(pools, name, value)
    model, before = load(cpus=8), thread_ids()
    (first,) = instances(model, 1)
    model.state = OnnxModel(model)
    (second,) = instances(model, 1)
    for busy in (first, second):
        wait_until(partial(run, busy), "a pool")
        wait_until(lambda: len(thread_ids() - before) == 7, "one pool's threads")
    assert not first._sessions.has_pool


def test_the_pool_is_used_until_every_core_has_a_batch(load, instances, monkeypatch):
    first, second = instances(load(graph=large(), cpus=2), 2)
    threads, run = [], ort.InferenceSession.run

    def spy(session, *arguments):
        threads.append(session.get_session_options().intra_op_num_threads)
        if len(threads) == 1:
            second.execute(batch)
        return run(session, *arguments)

    monkeypatch.setattr(ort.InferenceSession, "run", spy)
    inputs = {"x": np.ones((1, 2), np.float32)}
    batch = MagicMock(output_names=lambda: ["y"], run=lambda model: model(inputs))
    first.execute(batch)
    second.execute(batch)
    assert threads == [2, 1, 2]
