"""Measures tritoncore beside the real Triton: the same models and configs, default flags.

Both servers stay up, and take turns under perf_analyzer. The Triton that can be installed has only
its Python backend, so it runs the ONNX model through a model.py. Its C++ ONNX backend and GPUs are
not part of the comparison.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path

from benchmarks import chart, report
from benchmarks.load import PROTOCOLS, Load, Measurement
from benchmarks.peer import commands_folder
from benchmarks.repository import (
    BATCHING,
    DECOUPLED,
    add_model,
    add_onnx_model,
    add_python_model,
    parameter,
    scratch,
    tensors,
)
from benchmarks.servers import OURS, Server, serve

SERVERS = ("tritoncore", "Triton")
PROTOCOL_NAMES = {"http": "HTTP", "json": "HTTP JSON", "grpc": "gRPC", "stream": "gRPC stream"}


@dataclass(frozen=True)
class Row:
    title: str
    model: str
    concurrency: int
    goals: dict[str, float]
    """By protocol, the ratio to Triton's throughput that the project aims for."""


ROWS = {
    "python": Row("16 floats, Python", "small", 32, {"http": 1.5, "json": 1.5, "grpc": 1.1}),
    "lone": Row("16 floats, Python", "small", 1, {"http": 1.3, "json": 1.3, "grpc": 1.0}),
    "onnx": Row("16 floats, ONNX", "onnx", 32, {"http": 2.0, "grpc": 1.3}),
    "image": Row("600 kB in and out", "image", 4, {"http": 1.5, "grpc": 1.5}),
    "ensemble": Row("3 steps, ensemble", "ensemble", 32, {"http": 1.3, "grpc": 1.3}),
    "bls": Row("3 steps, BLS", "bls", 32, {"http": 1.3, "grpc": 1.3}),
    "decoupled": Row("64 responses", "decoupled", 4, {"stream": 1.2}),
}

Rounds = dict[tuple[str, str], dict[str, list[Measurement]]]
"""By row and protocol, then by server."""


def write_models(repository: Path, wanted: set[str], *, wrap_onnx: bool) -> None:
    if "small" in wanted:
        add_python_model(repository, "small", "identity", BATCHING, tensors())
    if "onnx" in wanted:
        add_onnx_model(repository, "onnx", wrap=wrap_onnx)
    if "image" in wanted:
        add_python_model(repository, "image", "identity", tensors("3, 224, 224"))
    if wanted & {"ensemble", "bls"}:
        steps = []
        for index, (source, target) in enumerate(pairwise("xaby"), start=1):
            add_python_model(repository, f"step{index}", "identity", BATCHING, tensors())
            steps.append(
                f'step {{ model_name: "step{index}" model_version: -1 '
                f'input_map {{ key: "x" value: "{source}" }} '
                f'output_map {{ key: "y" value: "{target}" }} }}'
            )
        ensemble = (
            f'platform: "ensemble" max_batch_size: 32 ensemble_scheduling {{ {" ".join(steps)} }}'
        )
        add_model(repository, "ensemble", ensemble, tensors())
        add_python_model(repository, "bls", "chain", BATCHING, tensors())
    if "decoupled" in wanted:
        sizes = parameter("responses", 64), parameter("floats", 16)
        add_python_model(repository, "decoupled", "stream", DECOUPLED, tensors(), *sizes)


def start_both(
    stack: ExitStack, peer: Path, models: set[str], flags: Sequence[str] = ()
) -> dict[str, Server]:
    servers = {}
    for name, command in zip(SERVERS, [[*OURS, *flags], [f"{peer}/tritonserver"]], strict=True):
        repository = stack.enter_context(scratch())
        write_models(repository, models, wrap_onnx=name == "Triton")
        servers[name] = stack.enter_context(serve(repository, command=command))
    return servers


def run_rounds(
    peer: Path, cases: list[tuple[str, str]], rounds: int, seconds: float, flags: list[str]
) -> Rounds:
    results: Rounds = defaultdict(lambda: defaultdict(list))
    wanted = {ROWS[row].model for row, _ in cases}
    with ExitStack() as stack:
        servers = start_both(stack, peer, wanted, flags)
        for number in range(rounds):
            for row, protocol in cases:
                load = Load(peer, ROWS[row].model, protocol, ROWS[row].concurrency)
                # Taking turns to go first cancels a steady drift in the machine's speed.
                for name in reversed(SERVERS) if number % 2 else SERVERS:
                    if number == 0:
                        load.warm_up(servers[name])
                    found = load.measure(servers[name], seconds)
                    results[row, protocol][name].append(found)
                    print(
                        f"round {number + 1} {row:9} {protocol:6} {name:10} "
                        f"{found.per_second:7.0f}/s  p99 {found.p99_us:7.0f} us  "
                        f"CPU {found.cpu_us:6.0f} us",
                        file=sys.stderr,
                    )
    return results


def summarise(results: Rounds) -> tuple[str, list[chart.Bar]]:
    lines, bars = [], []
    for (key, protocol), by_server in results.items():
        row = ROWS[key]
        ours, theirs = (Measurement.median(by_server[name]) for name in SERVERS)
        ratio, goal = ours.per_second / theirs.per_second, row.goals[protocol]
        workload = f"{row.title}, concurrency {row.concurrency}"
        lines.append(
            {
                "Workload": workload,
                "Protocol": PROTOCOL_NAMES[protocol],
                "Requests/s": f"{ours.per_second:,.0f} / {theirs.per_second:,.0f}",
                "Ratio": ratio,
                "Goal": f"{goal} {'met' if ratio >= goal else 'missed'}",
                "p99 (ms)": f"{ours.p99_us / 1000:.2f} / {theirs.p99_us / 1000:.2f}",
                "CPU per request (µs)": f"{ours.cpu_us:,.0f} / {theirs.cpu_us:,.0f}",
            }
        )
        bars.append(chart.Bar(f"{workload}, {PROTOCOL_NAMES[protocol]}", ratio, goal))
    return report.table(lines), bars


def main() -> None:
    parser = report.parser(__doc__, peer=True, seconds=3, rounds=3)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--protocols", nargs="+", choices=PROTOCOLS, default=list(PROTOCOLS))
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("build/benchmarks"),
        metavar="DIR",
        help="where to write compare.json, compare.md and compare.svg (default: %(default)s)",
    )
    parser.add_argument(
        "--flag", action="append", default=[], help="a flag for tritoncore, as in --flag=--name=1"
    )
    options = parser.parse_args()
    cases = [(r, p) for r in options.rows for p in ROWS[r].goals if p in options.protocols]
    if not cases:
        parser.error("none of those rows is measured over those protocols")

    peer = commands_folder(options.peer)
    results = run_rounds(peer, cases, options.rounds, options.seconds, options.flag)
    table, bars = summarise(results)
    method = (
        f"Pairs are tritoncore / Triton: medians of {options.rounds} interleaved rounds of "
        f"{options.seconds:g} s, with perf_analyzer on the same machine ({report.machine()}). "
        + "".join(f"tritoncore ran with {flag}. " for flag in options.flag)
        + "Triton runs the ONNX model through a model.py.\n"
    )
    print(f"\n{table}\n{method}")

    measurements = [
        {"row": row, "protocol": protocol, "server": name, "round": number, **asdict(found)}
        for (row, protocol), by_server in results.items()
        for name, rounds in by_server.items()
        for number, found in enumerate(rounds, start=1)
    ]
    options.output.mkdir(parents=True, exist_ok=True)
    for suffix, text in {
        "json": json.dumps({"method": method.strip(), "measurements": measurements}, indent=1),
        "md": f"{table}\n{method}",
        "svg": chart.draw("Throughput as a multiple of Triton's", bars),
    }.items():
        (options.output / f"compare.{suffix}").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
