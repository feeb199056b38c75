"""Cases for `tritoncore.backend.cuda`, run in a process that has a driver.

test_cuda.py runs them on the stand-in, and tests/gpu runs those that can on a real GPU.
"""

import asyncio
import ctypes
import gc
import os
import subprocess
import sys
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import triton_python_backend_utils as pb
from triton_python_backend_utils import _cuda as pb_cuda
from tritoncore.backend import DTYPES, Code, ServingError
from tritoncore.backend.cuda import (
    CudaError,
    CudaTensor,
    Event,
    Stream,
    check_device,
    on_device,
    pinned_empty,
    release_idle_memory,
)
from tritoncore.devices import memory
from tritoncore.devices.dlpack import read_capsule
from tritoncore.devices.driver import call, reporting_fatal_errors

LOG = Path(os.environ["STANDIN_LOG"]) if "STANDIN_LOG" in os.environ else None
standin_only = pytest.mark.skipif(LOG is None, reason="needs the stand-in driver")
driver = ctypes.CDLL("libcuda.so.1")
VALUES = np.arange(12, dtype=np.float32).reshape(4, 3)


def take_violations():
    lines = LOG.read_text().splitlines()
    LOG.write_text("")
    return [line for line in lines if line.startswith("violation")]


@pytest.fixture(autouse=True)
def strict():
    yield
    gc.collect()
    release_idle_memory()
    if LOG:
        for device in (0, 1):
            pb_cuda.synchronize(device)
            pb_cuda.pool(device).trim(0)
        assert take_violations() == []
        assert driver.standin_live_count() == 0
        assert driver.standin_current_device() == -1


@pytest.mark.parametrize("datatype", sorted(DTYPES.keys() - {"BYTES"}))
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_values_survive_copies_and_dlpack(datatype, shape):
    values = np.random.default_rng(0).integers(0, 100, shape).astype(DTYPES[datatype])
    tensor = CudaTensor.copy_of(values, 0)
    shared = CudaTensor.from_dlpack(tensor)
    assert (shared.pointer, shared.device_id) == (tensor.pointer, 0)
    np.testing.assert_array_equal(shared.to_host(), values, strict=True)


def test_strided_arrays_are_copied_in_order():
    np.testing.assert_array_equal(CudaTensor.copy_of(VALUES.T, 0).to_host(), VALUES.T)


def test_views_and_joins():
    tensor = CudaTensor.copy_of(VALUES, 0)
    np.testing.assert_array_equal(tensor.reshape((-1,)).to_host(), VALUES.ravel())
    joined = CudaTensor.concatenate([tensor.rows(3, 4), tensor.rows(0, 0), tensor.rows(0, 2)])
    np.testing.assert_array_equal(joined.to_host(), VALUES[[3, 0, 1]])
    with pytest.raises(ValueError, match="shape of a row"):
        CudaTensor.concatenate([tensor, tensor.reshape((3, 4))])
    for start, stop in [(3, 5), (-1, 1), (2, 1)]:
        with pytest.raises(ServingError, match="do not fit"):
            tensor.rows(start, stop)
    with pytest.raises(ServingError, match="cannot copy 12 bytes"):
        tensor.write(VALUES[0])


def test_a_block_is_reused_only_when_its_last_view_has_gone():
    tensor = CudaTensor.copy_of(VALUES, 0)
    pointer, row = tensor.pointer, tensor.rows(1, 2)
    del tensor
    other = CudaTensor.copy_of(-VALUES, 0)
    assert other.pointer != pointer
    np.testing.assert_array_equal(row.to_host(), VALUES[1:2])
    del row
    assert CudaTensor.empty((4, 3), VALUES.dtype, 0).pointer == pointer


def test_a_block_that_another_library_has_used_is_reused_after_a_wait():
    tensor = CudaTensor.copy_of(VALUES, 0)
    pointer, shared = tensor.pointer, CudaTensor.from_dlpack(tensor)
    result = pinned_empty((4, 3), VALUES.dtype, 0)
    with Stream(0) as stream:
        stream.copy(result, CudaTensor(pointer, shared.shape, shared.dtype, 0, None))
        del tensor, shared
        assert CudaTensor.copy_of(-VALUES, 0).pointer == pointer
    np.testing.assert_array_equal(result, VALUES)


@standin_only
def test_a_leased_block_is_reused_but_not_freed():
    tensor = CudaTensor.empty((200 << 20,), DTYPES["UINT8"], 0)
    pointer, leases = tensor.pointer, [tensor.owner.lease() for _ in range(2)]
    assert CudaTensor.empty(tensor.shape, tensor.dtype, 0).owner.lease() is None
    del tensor
    while leases:
        release_idle_memory()
        assert driver.standin_live_count() == 1
        assert CudaTensor.empty((200 << 20,), DTYPES["UINT8"], 0).pointer == pointer
        assert leases.pop()


def test_a_capsule_holds_its_memory():
    capsule = CudaTensor.copy_of(VALUES, 0).__dlpack__(max_version=(1, 0))
    release_idle_memory()
    tensor = CudaTensor(*read_capsule(capsule), owner=capsule)
    np.testing.assert_array_equal(tensor.to_host(), VALUES)


def test_a_host_consumer_is_refused_rather_than_given_a_device_address():
    with pytest.raises((BufferError, RuntimeError), match="device"):
        np.from_dlpack(CudaTensor.copy_of(VALUES, 0))


def test_readers_wait_for_the_ready_event():
    with Stream(0) as producer, Stream(0) as consumer:
        for read in (CudaTensor.to_host, lambda tensor: CudaTensor.from_dlpack(tensor).to_host()):
            tensor = CudaTensor.copy_of(-VALUES, 0)
            producer.copy(tensor, VALUES)
            tensor.ready = producer.record()
            np.testing.assert_array_equal(read(tensor), VALUES)
        producer.copy(tensor, VALUES + 1)
        tensor.ready = producer.record()
        result = pinned_empty((4, 3), VALUES.dtype, 0)
        consumer.copy(result, tensor)
        consumer.synchronize()
        np.testing.assert_array_equal(result, VALUES + 1)


def test_a_graph_replays_its_work():
    source, target = CudaTensor.copy_of(VALUES, 0), CudaTensor.copy_of(VALUES * 0, 0)
    with Stream(0, priority="highest", busy_wait=True) as stream:
        graph = stream.capture(lambda: stream.copy(target, source))
        stream.synchronize()
        assert not target.to_host().any()
        stream.launch(graph)
    np.testing.assert_array_equal(target.to_host(), VALUES)


def test_a_spoilt_capture_leaves_the_stream_usable():
    tensor = CudaTensor.empty((4, 3), VALUES.dtype, 0)
    with Stream(0, busy_wait=True) as stream:
        with pytest.raises(CudaError, match="CAPTURE"):
            stream.capture(stream.synchronize)
        stream.copy(tensor, VALUES)
    np.testing.assert_array_equal(tensor.to_host(), VALUES)


def test_pinned_memory_is_bounded():
    half = memory.pinned_limit() // 2
    arrays = [pinned_empty((half,), DTYPES["UINT8"], 0) for _ in range(3)]
    assert [array.flags.owndata for array in arrays] == [False, False, True]
    assert [memory.is_pinned(array[1:]) for array in arrays] == [True, True, False]
    assert memory.pinned_bytes_in_use() == memory.pinned_limit()
    del arrays
    assert memory.pinned_bytes_in_use() == 0


def test_threads_share_the_pools():
    def echo(number):
        values = np.full(number % 7 * 100, number, np.int32)
        return np.array_equal(CudaTensor.copy_of(values, 0).to_host(), values)

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(echo, range(200)))


def test_another_process_writes_through_an_ipc_handle():
    tensor = CudaTensor.copy_of(VALUES, 0)
    handle, offset = tensor.rows(1, 2).export_ipc()
    script = (
        "import numpy as np; from tritoncore.backend.cuda import CudaTensor;"
        f"row = CudaTensor.open_ipc({handle!r}, 0).view({offset}, (3,), np.dtype('f4'));"
        "row.write(-row.to_host())"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    np.testing.assert_array_equal(tensor.to_host(), VALUES * [[1], [-1], [1], [1]])


@pytest.mark.parametrize(
    ("handle", "device", "words"),
    [(b"x", 0, "64 bytes"), (bytes(64), 99, "no GPU 99"), (bytes(64), 0, "cannot be opened")],
)
def test_a_bad_ipc_handle_is_the_callers_mistake(handle, device, words):
    with pytest.raises(ServingError, match=words) as refusal:
        CudaTensor.open_ipc(handle, device)
    assert refusal.value.code is Code.INVALID_ARGUMENT


@standin_only
def test_copies_between_cards():
    there = CudaTensor.copy_of(CudaTensor.copy_of(VALUES, 0), 1)
    assert there.__dlpack_device__() == (2, 1)
    np.testing.assert_array_equal(there.to_host(), VALUES)


@standin_only
def test_the_event_loop_leaves_a_release_to_a_thread(monkeypatch):
    threads = []

    def noting(function, *arguments):
        if function == "cuEventDestroy":
            threads.append(threading.current_thread())
        return call(function, *arguments)

    async def drop():
        events.clear()
        await asyncio.sleep(0)

    events = [Event(0)]
    monkeypatch.setattr("tritoncore.devices.driver.call", noting)
    asyncio.run(drop())
    assert len(threads) == 1 and threads[0] is not threading.current_thread()


@standin_only
def test_a_python_model_takes_a_tensor_from_a_gpu_that_is_not_current():
    class LikeTorch(CudaTensor):
        def __dlpack__(self, **options):
            if driver.standin_current_device() != self.device_id:
                raise BufferError("the tensor is not on the current device")
            return super().__dlpack__(max_version=(1, 0))

    tensor = pb.Tensor.from_dlpack("X", LikeTorch.copy_of(VALUES, 1))
    copy = pb.Tensor.from_dlpack("Y", tensor.__dlpack__(copy=True))
    assert copy._data.address != tensor._data.address
    np.testing.assert_array_equal(copy.as_numpy(), VALUES)


@standin_only
@pytest.mark.parametrize("take", [CudaTensor.empty, pinned_empty])
@pytest.mark.parametrize(("most", "side"), [(64, 224), (16, 640)])
def test_varying_batches_settle_on_their_blocks(take, most, side):
    in_flight = deque(maxlen=2)
    for rows in np.random.default_rng(0).integers(1, most + 1, (2, 1000)).tolist():
        assert take_violations() == []
        for count in rows:
            in_flight.append(take((count, 3, side, side), VALUES.dtype, 0))
    assert LOG.read_text() == ""  # No allocation, and no free with its wait for the whole device.


@standin_only
def test_idle_memory_is_given_up_before_running_out():
    CudaTensor.empty((200 << 20,), DTYPES["UINT8"], 0)
    held = CudaTensor.empty((850 << 20,), DTYPES["UINT8"], 0)
    with pytest.raises(CudaError, match="OUT_OF_MEMORY") as failure:
        CudaTensor.empty(held.shape, held.dtype, 0)
    assert (failure.value.code, failure.value.sticky) == (Code.UNAVAILABLE, False)


@standin_only
def test_a_sticky_error_is_reported_as_fatal():
    reasons = []
    with reporting_fatal_errors(reasons.append):
        check_device(0)
        driver.standin_set_sticky_error(700)
        with pytest.raises(CudaError):
            check_device(0)
        driver.standin_set_sticky_error(0)
    assert len(reasons) == 1 and "CUDA_ERROR_ILLEGAL_ADDRESS" in reasons[0]


@standin_only
class TestTheStandInCatches:
    def test_a_wrong_context(self):
        with Stream(0) as stream, on_device(1), pytest.raises(CudaError, match="INVALID_CONTEXT"):
            call("cuStreamSynchronize", stream.handle)
        with pytest.raises(CudaError, match="INVALID_CONTEXT"):
            call("cuMemAlloc", 8)
        assert len(take_violations()) == 2

    def test_a_read_before_synchronisation(self):
        tensor = CudaTensor.empty((4, 3), VALUES.dtype, 0)
        with Stream(0) as stream:
            stream.copy(tensor, VALUES)
            assert not np.array_equal(tensor.to_host(), VALUES)
        assert "race" in take_violations()[0]

    def test_a_leak(self):
        script = "from tritoncore.devices.driver import *\nwith on_device(0): call('cuMemAlloc', 8)"
        subprocess.run([sys.executable, "-c", script], check=True)
        assert "leak memory" in LOG.read_text()
