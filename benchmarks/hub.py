"""Hugging Face models behind OpenAI's routes, beside infinity, `transformers serve` and bare
ONNX Runtime. All run in FP32, on texts that never repeat.

infinity needs an environment of its own, with 'infinity-emb[torch,server,optimum]==0.0.78', and
`transformers serve` needs accelerate in this one.
"""

import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection
from pydoc_data.topics import topics

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks import report
from benchmarks.repository import scratch
from benchmarks.servers import TIMEOUT, Server, exchange, free_ports, serve, stop

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 48
NO_REPORTS = dict.fromkeys(
    ("DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_UPDATE_CHECK"), "1"
)
WORDS = [word for word in " ".join(topics.values()).split() if word.isalpha()]
Measure = Callable[[float], float]
"""Works for about so many seconds, and gives its rate."""
_starts = random.Random(0)


def text(words: int) -> str:
    start = _starts.randrange(len(WORDS) - words)
    return " ".join(WORDS[start : start + words])


def mixed_texts() -> Iterator[str]:
    """Log-normal, with a median of about 38 tokens. Each run has the same lengths."""
    lengths = random.Random(1)
    while True:
        yield text(min(int(lengths.lognormvariate(3.5, 0.92)) + 1, 400))


def rate(workers: int, seconds: float, work: Callable[[], Iterator[int]]) -> float:
    """Each worker goes through `work`, which yields what it has done, and ends what it began."""

    def run(_: int) -> int:
        with closing(work()) as steps:
            counts = [next(steps)]
            while time.monotonic() < started + seconds:
                counts.append(next(steps))
        return sum(counts)

    started = time.monotonic()
    with ThreadPoolExecutor(workers) as pool:
        return sum(pool.map(run, range(workers))) / (time.monotonic() - started)


def embedding_rate(server: Server, clients: int, count: int, seconds: float) -> float:
    texts = iter(list(itertools.islice(mixed_texts(), 20_000)))

    def work() -> Iterator[int]:
        with closing(HTTPConnection(server.address["http"], timeout=TIMEOUT)) as connection:
            while True:
                body = {"model": MINILM, "input": list(itertools.islice(texts, count))}
                answer = post(connection, "/v1/embeddings", body | {"encoding_format": "base64"})
                yield len(json.loads(answer)["data"])

    return rate(clients, seconds, work)


def bare_rate(sessions: int, seconds: float) -> float:
    """Texts are sorted among 128, and batched up to 512 padded tokens."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0)) // sessions
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)
    texts = iter(list(itertools.islice(mixed_texts(), 20_000)))

    def work() -> Iterator[int]:
        while True:
            rows = sorted((tokenizer.encode(t).ids for t in itertools.islice(texts, 128)), key=len)
            while rows:
                count = max(512 // len(rows[-1]), 1)
                rows, batch = rows[:-count], rows[-count:]
                ids = np.array([row + [0] * (len(batch[-1]) - len(row)) for row in batch])
                mask = (ids > 0).astype(np.int64)
                session.run(
                    None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids * 0}
                )
            yield 128

    return rate(sessions, seconds, work)


def token_rate(server: Server, streams: int, seconds: float) -> float:
    def work() -> Iterator[int]:
        with closing(HTTPConnection(server.address["http"], timeout=TIMEOUT)) as connection:
            while True:
                # A system message of its own, so that no two prompts start alike.
                messages = [
                    {"role": "system", "content": text(12)},
                    {"role": "user", "content": f"Write a long story about: {text(8)}"},
                ]
                body = {"model": SMOLLM, "messages": messages, "temperature": 0, "stream": True}
                body |= {"max_tokens": NEW_TOKENS, "stream_options": {"include_usage": True}}
                events = post(connection, "/v1/chat/completions", body).splitlines()
                last = [line for line in events if b'"completion_tokens"' in line][-1]
                yield json.loads(last.removeprefix(b"data:"))["usage"]["completion_tokens"]

    return rate(streams, seconds, work)


def post(connection: HTTPConnection, path: str, body: object) -> bytes:
    headers = {"Content-Type": "application/json"}
    return exchange(connection, path, json.dumps(body).encode(), headers)


@contextmanager
def peer(*command: str) -> Iterator[Server]:
    ports = free_ports("http")
    with scratch() as folder:
        process = subprocess.Popen(
            [*command, "--host=127.0.0.1", f"--port={ports['http']}"],
            cwd=folder,
            env=os.environ | NO_REPORTS,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        server, deadline = Server(process, ports), time.monotonic() + TIMEOUT
        try:
            while process.poll() is None and time.monotonic() < deadline:
                with suppress(OSError):
                    server.call("/health")
                    break
                time.sleep(0.2)
            else:
                raise RuntimeError(f"{' '.join(command)} did not start")
            yield server
        finally:
            stop(process, server)


def main() -> None:
    parser = report.parser(__doc__, seconds=4, rounds=3)
    parser.add_argument("work", choices=("embed", "generate"))
    parser.add_argument("--infinity", metavar="COMMAND", help="its infinity_emb")
    parser.add_argument("--alone", action="store_true", help="leave `transformers serve` out")
    options = parser.parse_args()
    cases: dict[tuple[str, str], Measure] = {}
    with ExitStack() as stack:
        model = MINILM if options.work == "embed" else SMOLLM
        ours = serve(stack.enter_context(scratch()), f"hf:{model}", environment=NO_REPORTS)
        servers = {"tritoncore": stack.enter_context(ours)}
        if options.work == "embed":
            if options.infinity:
                flags = "--engine=torch --device=cpu --url-prefix=/v1 --no-bettertransformer"
                command = options.infinity, "v2", f"--model-id={model}", "--no-model-warmup"
                servers["infinity"] = stack.enter_context(peer(*command, *flags.split()))
            for (clients, count), name in itertools.product(((32, 1), (4, 32), (1, 1)), servers):
                measure = partial(embedding_rate, servers[name], clients, count)
                cases[f"{clients} clients of {count} texts", name] = measure
            for sessions in {1, len(os.sched_getaffinity(0))}:
                cases[f"{sessions} sorted batches at once", "ONNX Runtime"] = partial(
                    bare_rate, sessions
                )
        else:
            if not options.alone:
                command = sys.executable, "-m", "transformers.cli.transformers", "serve", model
                flags = "--device=cpu --dtype=float32 --continuous-batching --cb-block-size=64"
                flags += " --cb-num-blocks=64 --cb-max-batch-tokens=512"
                servers["transformers serve"] = stack.enter_context(peer(*command, *flags.split()))
            for streams, name in itertools.product((1, 8), servers):
                cases[f"{streams} streams", name] = partial(token_rate, servers[name], streams)
        rates: dict[tuple[str, str], list[float]] = {case: [] for case in cases}
        for _ in range(1 + options.rounds):  # The first warms up.
            for case, measure in cases.items():
                rates[case].append(measure(options.seconds))
                print(*case, f"{rates[case][-1]:.1f}", file=sys.stderr)
        memory = {name: server.proportional_mb() for name, server in servers.items()}
    unit = "Texts/s" if options.work == "embed" else "Tokens/s"
    rows = [
        {
            "Load": load,
            "Server": name,
            unit: statistics.median(found[1:]),
            "MB": memory.get(name, ""),
        }
        for (load, name), found in rates.items()
    ]
    print(f"{report.table(rows)}\nMedians of {options.rounds} rounds, on {report.machine()}")


if __name__ == "__main__":
    main()
