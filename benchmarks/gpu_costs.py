"""What GPU 0's pools, pinned gathering and kept mappings save, each beside the plain way."""

import base64
import json
import sys
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from http.client import HTTPConnection

import numpy as np

from benchmarks import report
from benchmarks.gpu import ONE, SKIPPED, rate
from benchmarks.repository import add_python_model, parameter, scratch, tensors
from benchmarks.servers import TIMEOUT, exchange, serve
from tritoncore.backend.cuda import CudaTensor, Stream, on_device, pinned_empty
from tritoncore.devices.driver import call
from tritoncore.devices.gpus import inventory

IMAGE = np.ones((1, 3, 224, 224), np.float32)
BATCH = (32, *IMAGE.shape[1:])
Comparison = tuple[str, float, float]


def allocation(seconds: float) -> Comparison:
    with on_device(0):
        plain = rate(lambda: call("cuMemFree", call("cuMemAlloc", 32 * IMAGE.nbytes)), seconds)
    pooled = rate(partial(CudaTensor.empty, BATCH, IMAGE.dtype, 0), seconds)
    return "Memory for 32 images: pooled, or allocated and freed", pooled, plain


def gathering(seconds: float) -> Comparison:
    parts, target = [IMAGE.copy() for _ in range(32)], CudaTensor.empty(BATCH, IMAGE.dtype, 0)

    def upload(is_pinned: bool) -> None:
        whole = pinned_empty(BATCH, IMAGE.dtype, 0) if is_pinned else None
        stream.copy(target, np.concatenate(parts, out=whole))
        stream.synchronize()

    with Stream(0) as stream:
        pinned, pageable = (rate(partial(upload, each), seconds) for each in (True, False))
    return "Gathering and uploading them: pinned, or pageable", pinned, pageable


def crossing_rates(seconds: float) -> Iterator[float]:
    region = CudaTensor.copy_of(IMAGE, 0)
    handle = {"b64": base64.b64encode(region.export_ipc()[0]).decode()}
    registration = {"raw_handle": handle, "device_id": 0, "byte_size": IMAGE.nbytes}
    where = {"shared_memory_region": "image", "shared_memory_byte_size": IMAGE.nbytes}
    request = {
        "inputs": [{"name": "x", "datatype": "FP32", "shape": IMAGE.shape, "parameters": where}],
        "outputs": [{"name": "y", "parameters": where}],
    }
    with scratch() as models:
        config = tensors("1, 3, 224, 224"), parameter("FORCE_CPU_ONLY_INPUT_TENSORS", "no")
        add_python_model(models, "step", "pass_on", *config, group=ONE)
        for flags in ([], ["--cuda-memory-pool-byte-size=0:0"]):
            with (
                serve(models, "--allow-client-shm=true", *flags) as server,
                closing(HTTPConnection(server.address["http"], timeout=TIMEOUT)) as connection,
            ):
                post = partial(exchange, connection)
                post(
                    "/v2/cudasharedmemory/region/image/register", json.dumps(registration).encode()
                )
                step = partial(post, "/v2/models/step/infer", json.dumps(request).encode())
                yield rate(step, seconds)


def crossing(seconds: float) -> Comparison:
    kept, reopened = crossing_rates(seconds)
    return "An image through a Python model: mappings kept, or reopened", kept, reopened


def main() -> None:
    seconds = report.parser(__doc__, seconds=2).parse_args().seconds
    if not inventory().gpus:
        print(inventory().describe("; "))
        sys.exit(SKIPPED)
    found = [case(seconds) for case in (allocation, gathering, crossing)]
    rows = [
        {"Work": title, "As served (µs)": 1e6 / ours, "The plain way (µs)": 1e6 / plain}
        for title, ours, plain in found
    ]
    print(report.table(rows))


if __name__ == "__main__":
    main()
