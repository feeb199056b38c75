"""One plan, served by the TensorRT backend and run by bare TensorRT in a loop. Needs a GPU.

The bare loop copies a batch from page-locked memory, runs it, copies the result back and waits.
"""

import shutil
import statistics
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks import report
from benchmarks.peer import commands_folder
from benchmarks.perf_analyzer import PerfAnalyzer
from benchmarks.repository import add_model, scratch
from benchmarks.servers import serve
from tritoncore.backend.cuda import CudaTensor, Stream, gpu_info, on_device, pinned_empty

BATCH = 8
WARM_UP = 20
VARIANTS = {
    "one instance": ("instance_group { gpus: 0 }", 1),
    "CUDA graphs": ("instance_group { gpus: 0 } optimization { cuda { graphs: true } }", 1),
    "two instances": ("instance_group { gpus: 0 count: 2 }", 4),
}


def write_dense_model(path: Path, width: int = 1024, layers: int = 24) -> None:
    random = np.random.default_rng(0)
    nodes, weights = [], []
    names = ["x", *(f"hidden{layer}" for layer in range(1, layers)), "y"]
    for layer in range(layers):
        values = random.normal(0, width**-0.5, (width, width)).astype(np.float32)
        weights.append(numpy_helper.from_array(values, f"weights{layer}"))
        nodes.append(helper.make_node("MatMul", [names[layer], f"weights{layer}"], [f"sum{layer}"]))
        nodes.append(helper.make_node("Tanh", [f"sum{layer}"], [names[layer + 1]]))
    x, y = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, ["n", width]) for n in "xy")
    graph = helper.make_graph(nodes, "dense", [x], [y], weights)
    onnx.save(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), path
    )


def run_bare(plan: Path, seconds: float) -> float:
    """Batches a second."""
    import tensorrt as trt

    with on_device(0), Stream(0) as stream:
        runtime = trt.Runtime(trt.Logger())
        engine = runtime.deserialize_cuda_engine(plan.read_bytes())
        context = engine.create_execution_context(trt.ExecutionContextAllocationStrategy.STATIC)
        buffers = []
        for name in map(engine.get_tensor_name, range(2)):
            shape = (BATCH, *tuple(engine.get_tensor_shape(name))[1:])
            if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT:
                context.set_input_shape(name, shape)
            host = pinned_empty(shape, np.dtype(np.float32), 0)
            host[...] = 1
            device = CudaTensor.empty(shape, host.dtype, 0)
            context.set_tensor_address(name, device.pointer)
            buffers.append((host, device))
        (given, given_there), (result, result_there) = buffers

        batches, started = -WARM_UP, time.perf_counter()
        while batches <= 0 or time.perf_counter() < started + seconds:
            if batches == 0:
                started = time.perf_counter()
            batches += 1
            stream.copy(given_there, given)
            if not context.execute_async_v3(stream.handle):
                raise RuntimeError("TensorRT could not run the plan")
            stream.copy(result, result_there)
            stream.synchronize()
        elapsed = time.perf_counter() - started
        del context, engine, runtime
    return batches / elapsed


def main() -> None:
    parser = report.parser(__doc__, peer=True, seconds=10, rounds=3)
    text = "a model with one FP32 input and output, variable in the first axis alone"
    parser.add_argument("--onnx", type=Path, help=f"{text} (default: 24 dense layers)")
    options = parser.parse_args()
    peer = commands_folder(options.peer)

    with scratch() as folder:
        source, repository, cache = options.onnx, folder / "models", folder / "cache"
        if source is None:
            write_dense_model(source := folder / "model.onnx")
        loads = {}
        for index, (title, (config, clients)) in enumerate(VARIANTS.items()):
            # A whole batch in each request, so that both sides do the same work.
            lines = ('backend: "tensorrt"', f"max_batch_size: {BATCH}", config)
            shutil.copy(source, add_model(repository, f"model{index}", *lines) / "model.onnx")
            loads[title] = PerfAnalyzer(peer, f"model{index}", "grpc", clients, [f"-b{BATCH}"])

        flags = (f"--backend-config=tensorrt,plan-cache-directory={cache}",)
        rates: dict[str, list[float]] = {title: [] for title in ("bare TensorRT", *loads)}
        with serve(repository, *flags, "--model-load-thread-count=1") as server:
            [plan] = cache.glob("*.plan")
            for _ in range(options.rounds):
                rates["bare TensorRT"].append(run_bare(plan, options.seconds))
                for title, load in loads.items():
                    rates[title].append(load.measure(server, options.seconds).per_second / BATCH)

    medians = {title: statistics.median(rounds) for title, rounds in rates.items()}
    print(f"{gpu_info(0).name}; {report.machine()}\n")
    rows = [
        {
            "Run": title,
            "Clients": loads[title].concurrency if title in loads else "",
            f"Batches of {BATCH}/s": rate,
            "Of bare": f"{rate / medians['bare TensorRT']:.0%}",
        }
        for title, rate in medians.items()
    ]
    print(report.table(rows))


if __name__ == "__main__":
    main()
