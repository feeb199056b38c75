"""Measures tritoncore beside the real Triton: the same models and configs, default flags.

Both servers stay up and take turns, first under varied requests and then under perf_analyzer,
which repeats one request. The Triton that can be installed has only its Python backend, so it runs
the ONNX model through a model.py. Its C++ ONNX backend and GPUs are not part of the comparison.
"""

import json
import shlex
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from benchmarks import chart, report
from benchmarks.load import Load, Measurement, interleave
from benchmarks.peer import commands_folder
from benchmarks.perf_analyzer import PerfAnalyzer
from benchmarks.repository import scratch
from benchmarks.servers import OURS, Server, serve
from benchmarks.varied import Varied
from benchmarks.workloads import PROTOCOL_NAMES, SUITES, VARIED, Suite, Workload, write_models

Case = tuple[Workload, str]
"""With its protocol."""


def start_servers(stack: ExitStack, models: set[str], options: Namespace) -> dict[str, Server]:
    commands = {"tritoncore": [*options.command, *options.flag]}
    if not options.alone:
        commands["Triton"] = [f"{options.peer}/tritonserver"]
    servers = {}
    for name, command in commands.items():
        repository = stack.enter_context(scratch())
        write_models(repository, models, wrap_onnx=name == "Triton")
        servers[name] = stack.enter_context(serve(repository, command=command))
        print(f"{name} is process {servers[name].process.pid}", file=sys.stderr)
    return servers


def make_load(suite: Suite, workload: Workload, protocol: str, peer: Path) -> Load:
    if suite is VARIED:
        return Varied(workload.model, workload.encoding or protocol, workload.concurrency)
    return PerfAnalyzer(peer, workload.model, protocol, workload.concurrency)


def columns_alone(ours: Measurement) -> dict[str, object]:
    return {
        "Requests/s": ours.per_second,
        "p50 (ms)": ours.p50_us / 1000,
        "p99 (ms)": ours.p99_us / 1000,
        "Server's CPU (µs)": ours.server_cpu_us,
        "Workers' CPU (µs)": ours.workers_cpu_us,
        "Client's CPU (µs)": ours.client_cpu_us,
    }


def columns_beside(ours: Measurement, theirs: Measurement, goal: float) -> dict[str, object]:
    ratio = ours.per_second / theirs.per_second
    return {
        "Requests/s": f"{ours.per_second:,.0f} / {theirs.per_second:,.0f}",
        "Ratio": ratio,
        "Goal": f"{goal} {'met' if ratio >= goal else 'missed'}",
        "p50 (ms)": f"{ours.p50_us / 1000:.2f} / {theirs.p50_us / 1000:.2f}",
        "p99 (ms)": f"{ours.p99_us / 1000:.2f} / {theirs.p99_us / 1000:.2f}",
        "CPU per request (µs)": f"{ours.cpu_us:,.0f} / {theirs.cpu_us:,.0f}",
        "Client's (µs)": f"{ours.client_cpu_us:,.0f} / {theirs.client_cpu_us:,.0f}",
    }


def ratio_table(ratios: Mapping[Case, float]) -> str:
    protocols = dict.fromkeys(protocol for _, protocol in ratios)
    rows = [
        {"Workload": workload.title}
        | {PROTOCOL_NAMES[name]: ratios.get((workload, name), "") for name in protocols}
        for workload in dict.fromkeys(workload for workload, _ in ratios)
    ]
    return report.table(rows)


def label(case: Case) -> str:
    return f"{case[0].title}, {PROTOCOL_NAMES[case[1]]}"


def run_suite(suite: Suite, cases: Sequence[Case], options: Namespace) -> dict[str, str]:
    """Gives the text of each file to write, by its suffix."""
    rounds, seconds = options.rounds or suite.rounds, options.seconds or suite.seconds
    loads = {case: make_load(suite, *case, options.peer) for case in cases}
    with ExitStack() as stack:
        servers = start_servers(stack, {workload.model for workload, _ in cases}, options)
        turns = {
            f"{label(case)}, {name}": (server, load)
            for case, load in loads.items()
            for name, server in servers.items()
        }
        results = interleave(turns, rounds, seconds)

    rows, ratios = [], {}
    for case in cases:
        workload, protocol = case
        found = [Measurement.median(results[f"{label(case)}, {name}"]) for name in servers]
        about = {"Workload": workload.title, "Protocol": PROTOCOL_NAMES[protocol]}
        if options.alone:
            rows.append(about | columns_alone(*found))
        else:
            rows.append(about | columns_beside(*found, workload.goals[protocol]))
            ratios[case] = found[0].per_second / found[1].per_second
    method = (
        f"{suite.title}, {' / '.join(servers)}: medians of {rounds} interleaved rounds of "
        f"{seconds:g} s, with the client on the same machine ({report.machine()})."
        + "".join(f" tritoncore ran with {flag}." for flag in options.flag)
    )
    files = {
        "md": f"{report.table(rows)}\n{method}\n",
        "json": json.dumps({"method": method, "rounds": results}, default=asdict, indent=1),
    }
    if ratios and suite is VARIED:
        files["md"] = f"{ratio_table(ratios)}\n{files['md']}"
        bars = [chart.Bar(label(case), ratio) for case, ratio in ratios.items()]
        files["svg"] = chart.draw("Requests a second, as a multiple of Triton's", bars)
    return files


def parse_options() -> Namespace:
    listing = [
        f"{suite.name}: {suite.rounds} rounds of {suite.seconds:g} s by default\n"
        + "".join(f"  {name:10}{workload.title}\n" for name, workload in suite.workloads.items())
        for suite in SUITES
    ]
    parser = report.parser("\n".join([__doc__, *listing]), peer=True)
    parser.add_argument(
        "--loads",
        nargs="+",
        choices=[name for suite in SUITES for name in (suite.name, *suite.workloads)],
        default=[suite.name for suite in SUITES],
        metavar="LOAD",
        help="loads or whole groups, from the list above (default: all)",
    )
    parser.add_argument("--protocols", nargs="+", choices=PROTOCOL_NAMES, default=PROTOCOL_NAMES)
    parser.add_argument("--rounds", type=int, help="report the medians of this many rounds")
    parser.add_argument("--seconds", type=float, help="the length of each measurement")
    parser.add_argument("--alone", action="store_true", help="leave Triton out")
    parser.add_argument(
        "--flag", action="append", default=[], help="a flag for tritoncore, as in --flag=--name=1"
    )
    parser.add_argument(
        "--command",
        type=shlex.split,
        default=OURS,
        help="what starts tritoncore, such as 'python -m cProfile -o FILE -m tritoncore serve'",
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("build/benchmarks"),
        metavar="DIR",
        help="where to write the tables, every round's figures and a chart (default: %(default)s)",
    )
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    chosen = [
        (suite, cases)
        for suite in SUITES
        if (cases := suite.cases(options.loads, options.protocols))
    ]
    if not chosen:
        sys.exit("none of those loads is measured over those protocols")
    if not options.alone or any(suite is not VARIED for suite, _ in chosen):
        options.peer = commands_folder(options.peer)
    options.output.mkdir(parents=True, exist_ok=True)
    for suite, cases in chosen:
        files = run_suite(suite, cases, options)
        print(f"\n{files['md']}", flush=True)
        for suffix, text in files.items():
            (options.output / f"{suite.name}.{suffix}").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
