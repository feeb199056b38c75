"""MiniLM, served without a config, beside the best that bare ONNX Runtime does on the same input.

Bare ONNX Runtime is tried with each split of the CPUs between sessions and their threads, at each
batch size; its best setting then takes turns with the server. perf_analyzer shares the CPUs.
"""

import json
import os
import shutil
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

from benchmarks import report
from benchmarks.load import WARM_UP_SECS, Measurement
from benchmarks.peer import commands_folder
from benchmarks.perf_analyzer import PerfAnalyzer
from benchmarks.repository import scratch
from benchmarks.servers import serve


@dataclass(frozen=True)
class Bare:
    sessions: int
    threads: int
    batch: int

    def __str__(self) -> str:
        return f"bare, sessions: {self.sessions}, threads: {self.threads}, batch: {self.batch}"

    def measure(self, path: str, row: dict[str, list[int]], seconds: float) -> float:
        """Gives sentences a second."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.threads
        feeds = {name: np.array([values] * self.batch, np.int64) for name, values in row.items()}
        sessions = [
            onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
            for _ in range(self.sessions)
        ]

        def rate(session: Any) -> float:
            session.run(None, feeds)
            runs, started = 0, time.monotonic()
            while (elapsed := time.monotonic() - started) < seconds:
                session.run(None, feeds)
                runs += 1
            return runs * self.batch / elapsed

        with ThreadPoolExecutor(self.sessions) as pool:
            return sum(pool.map(rate, sessions))


def main() -> None:
    parser = report.parser(__doc__, peer=True, seconds=3, rounds=3)
    parser.add_argument("--tokens", type=int, default=128, help="in each sentence")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 2, 4, 8], help="to try bare")
    parser.add_argument("--concurrency", type=int, default=8)
    options = parser.parse_args()

    peer, cpus = commands_folder(options.peer), sorted(os.sched_getaffinity(0))
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    row = {
        "input_ids": np.random.default_rng(0).integers(1000, 30000, options.tokens).tolist(),
        "attention_mask": [1] * options.tokens,
        "token_type_ids": [0] * options.tokens,
    }
    splits = [count for count in range(1, len(cpus) + 1) if len(cpus) % count == 0]
    settings = [Bare(n, len(cpus) // n, batch) for n in splits for batch in options.batches]
    best = max(settings, key=lambda setting: setting.measure(path, row, options.seconds / 2))

    with ExitStack() as stack:
        repository = stack.enter_context(scratch())
        (repository / "minilm/1").mkdir(parents=True)
        shutil.copyfile(path, repository / "minilm/1/model.onnx")
        data = Path(repository, "input.json")
        tensors = {name: {"content": ids, "shape": [len(ids)]} for name, ids in row.items()}
        data.write_text(json.dumps({"data": [tensors]}))
        http = PerfAnalyzer(peer, "minilm", "http", options.concurrency, [f"--input-data={data}"])
        whole = stack.enter_context(serve(repository))
        single = stack.enter_context(serve(repository, cpus=cpus[:1]))
        cases = {
            f"HTTP, concurrency {http.concurrency}": (whole, len(cpus), http),
            f"gRPC, concurrency {http.concurrency}": (
                whole,
                len(cpus),
                replace(http, protocol="grpc"),
            ),
            "HTTP, concurrency 1": (whole, len(cpus), replace(http, concurrency=1)),
            f"HTTP, concurrency {http.concurrency}, one CPU": (single, 1, http),
        }
        bare: list[float] = []
        served: dict[str, list[Measurement]] = {title: [] for title in cases}
        for server, _, load in cases.values():
            load.measure(server, WARM_UP_SECS)
        for _ in range(options.rounds):
            bare.append(best.measure(path, row, options.seconds))
            for title, (server, _, load) in cases.items():
                served[title].append(load.measure(server, options.seconds))

    limit = statistics.median(bare)
    rows = [(str(best), len(cpus), limit, "")]
    for title, (_, count, _) in cases.items():
        found = Measurement.median(served[title])
        use = found.cpu_us * found.per_second / 1e6 / count
        rows.append((title, count, found.per_second, f"{use:.0%}"))
    lines = [
        {"Case": title, "CPUs": n, "Sentences/s": rate, "Of bare": rate / limit, "CPU use": use}
        for title, n, rate, use in rows
    ]
    print(f"{report.table(lines)}\n{options.tokens} tokens a sentence, on {report.machine()}")


if __name__ == "__main__":
    main()
