"""One network on GPU 0: served, and run by the bare runtime in a loop.

The bare loop uploads a batch, runs it, downloads the result and waits. Each request holds a whole
batch, so both sides do the same work. It exits with 77 if the runtime cannot use the GPU.
"""

import json
import shutil
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks import report
from benchmarks.bystanders import small_requests
from benchmarks.repository import BATCHING, add_model, add_python_model, scratch, tensors
from benchmarks.servers import TIMEOUT, Server, exchange, serve
from tritoncore.backend.cuda import CudaTensor, Stream, on_device, pinned_empty
from tritoncore.devices.gpus import inventory
from tritoncore.devices.trials import gpu_problem

BATCH, WIDTH, LAYERS = 64, 1024, 24
CLIENTS, WARM_UP, SKIPPED = 8, 20, 77
X = np.random.default_rng(0).normal(size=(BATCH, WIDTH)).astype(np.float32)
ONE = "instance_group { kind: KIND_GPU gpus: 0 }"
VARIANTS = {"one instance": ONE, "two instances": ONE.replace("}", "count: 2 }")}
TENSORRT_VARIANTS = {
    "CUDA graphs": ONE + " optimization { cuda { graphs: true } }",
}
BUSY = "one instance, beside 64 small requests in flight"
Step = Callable[[], Any]


def write_dense_model(path: Path, width: int = WIDTH, layers: int = LAYERS) -> None:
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


def write_torch_model(path: Path) -> None:
    import torch

    torch.manual_seed(0)
    pairs = [(torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh()) for _ in range(LAYERS)]
    network = torch.nn.Sequential(*(part for pair in pairs for part in pair)).eval()
    shapes = ({0: torch.export.Dim("batch", max=BATCH)},)
    program = torch.export.export(network, (torch.from_numpy(X),), dynamic_shapes=shapes)
    torch.export.save(program, path)


@contextmanager
def bare_pytorch(source: Path) -> Iterator[Step]:
    import torch

    network = torch.export.load(source).module().to("cuda")
    given = torch.from_numpy(X).pin_memory()
    with torch.inference_mode():
        yield lambda: network(given.to("cuda", non_blocking=True)).cpu().numpy()


@contextmanager
def bare_onnxruntime(source: Path) -> Iterator[Step]:
    import onnxruntime

    onnxruntime.preload_dlls()
    session = onnxruntime.InferenceSession(source, providers=["CUDAExecutionProvider"])
    yield lambda: session.run(None, {"x": X})[0]


@contextmanager
def bare_tensorrt(source: Path) -> Iterator[Step]:
    """It runs the plan that the server built."""
    import tensorrt as trt

    [plan] = source.parent.glob("cache/*.plan")
    with on_device(0), Stream(0) as stream:
        runtime = trt.Runtime(trt.Logger())
        engine = runtime.deserialize_cuda_engine(plan.read_bytes())
        context = engine.create_execution_context(trt.ExecutionContextAllocationStrategy.STATIC)
        given, result = (pinned_empty(X.shape, X.dtype, 0) for _ in range(2))
        x, y = (CudaTensor.empty(X.shape, X.dtype, 0) for _ in range(2))
        given[...] = X
        context.set_input_shape("x", X.shape)
        context.set_tensor_address("x", x.pointer)
        context.set_tensor_address("y", y.pointer)

        def step(context: Any) -> Any:
            stream.copy(x, given)
            if not context.execute_async_v3(stream.handle):
                raise RuntimeError("TensorRT could not run the plan")
            stream.copy(result, y)
            stream.synchronize()
            return result

        yield partial(step, context)


RUNTIMES = {
    "onnxruntime": ("onnxruntime", "tritoncore_onnx", bare_onnxruntime),
    "pytorch": ("torch", "tritoncore_pytorch", bare_pytorch),
    "tensorrt": ("tensorrt", "tritoncore_tensorrt", bare_tensorrt),
}


def obstacle(runtime: str) -> str:
    """Why it cannot run on GPU 0; empty if it can."""
    library, plugin, _ = RUNTIMES[runtime]
    if missing := [name for name in (library, plugin) if not find_spec(name)]:
        return f"{missing[0]} is not installed"
    if not inventory().gpus:
        return inventory().describe("; ")
    return gpu_problem(getattr(import_module(plugin), "GPU_TRIAL", ""), inventory().gpus[0])


def rate(step: Step, seconds: float) -> float:
    for _ in range(WARM_UP):
        step()
    count, started = 0, time.perf_counter()
    while time.perf_counter() < started + seconds:
        step()
        count += 1
    return count / (time.perf_counter() - started)


def served_rate(server: Server, model: str, expected: Any, seconds: float) -> float:
    given = {"name": "x", "datatype": "FP32", "shape": X.shape}
    given["parameters"] = {"binary_data_size": X.nbytes}
    head = json.dumps({"inputs": [given], "parameters": {"binary_data_output": True}}).encode()
    request = head + X.tobytes(), {"Inference-Header-Content-Length": str(len(head))}

    def client(_: int) -> float:
        with closing(HTTPConnection(server.address["http"], timeout=TIMEOUT)) as connection:
            step = partial(exchange, connection, f"/v2/models/{model}/infer", *request)
            answer = np.frombuffer(step()[-X.nbytes :], X.dtype).reshape(X.shape)
            np.testing.assert_allclose(answer, expected, atol=1e-2)
            return rate(step, seconds)

    with ThreadPoolExecutor(CLIENTS) as clients:
        return sum(clients.map(client, range(CLIENTS)))


def main() -> None:
    parser = report.parser(__doc__, seconds=5, rounds=3)
    parser.add_argument("runtime", choices=RUNTIMES)
    options = parser.parse_args()
    if reason := obstacle(runtime := options.runtime):
        print(reason)
        sys.exit(SKIPPED)
    variants = VARIANTS | (TENSORRT_VARIANTS if runtime == "tensorrt" else {})
    rates: dict[str, list[float]] = {title: [] for title in ("bare", *variants, BUSY)}

    with scratch() as folder:
        source = folder / ("model.pt2" if runtime == "pytorch" else "model.onnx")
        (write_torch_model if runtime == "pytorch" else write_dense_model)(source)
        for index, lines in enumerate(variants.values()):
            config = f'backend: "{runtime}" max_batch_size: {BATCH}', tensors(str(WIDTH)), lines
            shutil.copy(source, add_model(folder / "models", f"model{index}", *config))
        add_python_model(folder / "models", "other", "identity", BATCHING, tensors())
        cache = f"--backend-config=tensorrt,plan-cache-directory={folder / 'cache'}"
        with serve(folder / "models", cache) as server, RUNTIMES[runtime][2](source) as step:
            expected = step().copy()
            for _ in range(options.rounds):
                rates["bare"].append(rate(step, options.seconds))
                for index, title in enumerate(variants):
                    measured = served_rate(server, f"model{index}", expected, options.seconds)
                    rates[title].append(measured)
                with small_requests(server, "other", 64):
                    rates[BUSY].append(served_rate(server, "model0", expected, options.seconds))

    medians = {title: statistics.median(rounds) for title, rounds in rates.items()}
    print(f"{LAYERS} dense layers of {WIDTH}, {CLIENTS} HTTP clients; {report.machine()}\n")
    rows = [
        {"Run": title, f"Batches of {BATCH}/s": each, "Of bare": each / medians["bare"]}
        for title, each in medians.items()
    ]
    print(report.table(rows))


if __name__ == "__main__":
    main()
