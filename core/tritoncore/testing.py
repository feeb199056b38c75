"""The contract that every backend should meet, as pytest tests.

class TestMyBackend(BackendContract):
    def write_model(self, folder): ...
    def sample(self, seed): ...
"""

import asyncio
import gc
import json
import re
import shutil
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import psutil
from google.protobuf import text_format

from tritoncore.config import parse_config_json
from tritoncore.errors import ServingError
from tritoncore.messages import InferResponse
from tritoncore.server import Server
from tritoncore.tensors import Array, on_host

__all__ = ["BackendContract"]

_MODEL = "contract"
_Arrays = Mapping[str, Array]


class BackendContract(ABC):
    """Subclass it under a name that starts with `Test`. The model must not be decoupled."""

    settings: ClassVar[dict[str, Any]] = {}
    """Further arguments for `tritoncore.Server`."""

    @abstractmethod
    def write_model(self, folder: Path) -> None:
        """Writes a model into the empty `folder`: version `1`, and a config without a `name`.

        It must batch, with a `max_batch_size` of 4 or more.
        """

    @abstractmethod
    def sample(self, seed: int) -> tuple[_Arrays, _Arrays]:
        """The inputs of a request with one row, and its outputs. They differ with the seed."""

    def failing_inputs(self) -> _Arrays | None:
        """Inputs that are shaped like a sample's but make the model fail, if there are any."""
        return None

    def test_it_gives_the_expected_outputs_and_leaves_inputs_alone(self, tmp_path: Path) -> None:
        with self._server(tmp_path) as server:
            inputs, expected = self.sample(0)
            _check(server.infer(_MODEL, inputs), expected)
            np.testing.assert_equal(dict(inputs), dict(self.sample(0)[0]))
            for name in expected:
                _check(server.infer(_MODEL, inputs, outputs=[name]), {name: expected[name]})

    def test_outputs_outlive_later_requests_and_the_server(self, tmp_path: Path) -> None:
        with self._server(tmp_path) as server:
            responses = [server.infer(_MODEL, self.sample(seed)[0]) for seed in range(8)]
        for seed, response in enumerate(responses):
            _check(response, self.sample(seed)[1])

    def test_each_request_of_a_batch_gets_its_own_rows(self, tmp_path: Path) -> None:
        with self._server(tmp_path, batches_of=4) as server:
            answers = _together(server, [self.sample(seed)[0] for seed in range(4)])
            for seed, answer in enumerate(answers):
                _check(answer, self.sample(seed)[1])
            _wait_for(lambda: _metric(server, "nv_inference_exec_count") == 1, "one execution")

    def test_a_bad_request_fails_alone(self, tmp_path: Path) -> None:
        (inputs, expected), failing = self.sample(0), self.failing_inputs()
        with self._server(tmp_path, batches_of=3 if failing else 2) as server:
            first, bad, last = _together(server, [inputs, failing or {}, inputs])
        assert isinstance(bad, ServingError), f"the bad request was answered with {bad}"
        _check(first, expected)
        _check(last, expected)

    def test_cancelled_requests_end_and_disturb_no_other(self, tmp_path: Path) -> None:
        async def cancel_every_other(server: Server) -> list[InferResponse]:
            samples = (self.sample(seed)[0] for seed in range(40))
            calls = [asyncio.create_task(server.infer_async(_MODEL, each)) for each in samples]
            await calls[0]
            for call in calls[1::2]:
                call.cancel()
            return await asyncio.gather(*calls[::2])

        with self._server(tmp_path) as server:
            for half_seed, response in enumerate(asyncio.run(cancel_every_other(server))):
                _check(response, self.sample(2 * half_seed)[1])
            outcomes = "nv_inference_request_(?:success|failure)"
            _wait_for(lambda: _metric(server, outcomes) == 40, "every request to end")

    def test_damaged_model_files_fail_the_load_only(self, tmp_path: Path) -> None:
        with self._server(tmp_path) as server:
            damaged = shutil.copytree(tmp_path / _MODEL, tmp_path / "damaged")
            for file in (damaged / "1").rglob("*"):
                if file.is_file():
                    file.write_bytes(b"not a model (")
            try:
                server.load_model("damaged")
            except ServingError:
                inputs, expected = self.sample(0)
                _check(server.infer(_MODEL, inputs), expected)
            else:
                raise AssertionError("a model whose files are damaged was loaded")

    def test_unloading_leaves_nothing_behind(self, tmp_path: Path) -> None:
        inputs, expected = self.sample(0)

        def cycle(server: Server) -> None:
            server.load_model(_MODEL)
            _check(server.infer(_MODEL, inputs), expected)
            server.unload_model(_MODEL)

        # The first server lets libraries start whatever they keep for the life of the process.
        with self._server(tmp_path) as server:
            cycle(server)
        before = _resources()
        with self._server(tmp_path) as server:
            for _ in range(3):
                cycle(server)
        _wait_for(
            lambda: all(count <= before[kind] for kind, count in _resources().items()),
            f"threads, processes and open files to return to {before}",
        )

    def _server(self, repository: Path, batches_of: int = 0) -> Server:
        folder = repository / _MODEL
        if not folder.exists():
            folder.mkdir()
            self.write_model(folder)
        settings = {**self.settings, "model_control_mode": "explicit", "load_model": [_MODEL]}
        if batches_of:
            with Server(repository, **settings) as server:
                config = parse_config_json(json.dumps(server.model_config(_MODEL)))
            config.dynamic_batching.preferred_batch_size[:] = [batches_of]
            config.dynamic_batching.max_queue_delay_microseconds = 30_000_000
            (folder / "config.pbtxt").write_text(text_format.MessageToString(config))
        return Server(repository, **settings)


def _together(server: Server, requests: list[_Arrays]) -> list[InferResponse | BaseException]:
    async def send() -> list[InferResponse | BaseException]:
        calls = [server.infer_async(_MODEL, inputs) for inputs in requests]
        return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(send())


def _check(answer: InferResponse | BaseException, expected: _Arrays) -> None:
    if isinstance(answer, BaseException):
        raise answer
    names = sorted(answer.outputs)
    assert names == sorted(expected), f"got the outputs {names}, not {sorted(expected)}"
    for name, wanted in expected.items():
        got = on_host(answer.outputs[name])
        kinds = (got.dtype, got.shape), (wanted.dtype, wanted.shape)
        assert kinds[0] == kinds[1], f"output '{name}' is {kinds[0]}, not {kinds[1]}"
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(got, wanted, rtol=1e-3, atol=1e-6, err_msg=name)
        else:
            np.testing.assert_array_equal(got, wanted, err_msg=name)


def _metric(server: Server, name_pattern: str) -> float:
    samples = re.findall(rf"^{name_pattern}\{{.*\}} (\S+)$", server.metrics(), re.MULTILINE)
    return sum(map(float, samples))


def _resources() -> dict[str, int]:
    gc.collect()
    process = psutil.Process()
    return {
        "threads": threading.active_count(),
        "processes": len(process.children(recursive=True)),
        "open files": process.num_fds() if psutil.POSIX else len(process.open_files()),
    }


def _wait_for(condition: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
