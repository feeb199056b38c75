"""`tritoncore tune`: choose a model's instances and threads, by trying them."""

import argparse
import asyncio
import logging
import os
import sys
from copy import deepcopy
from pathlib import Path

from google.protobuf import text_format

from tritoncore.cli.tune_report import chart, config_lines, table
from tritoncore.cli.tune_samples import VARIABLE_SIZE, Sample, make_samples, read_samples
from tritoncore.cli.tune_search import WORTHWHILE, Point, Search, best_of
from tritoncore.config.problems import printable
from tritoncore.config.schema import ModelConfig
from tritoncore.devices.cpu import cpu_budget
from tritoncore.engine import Engine
from tritoncore.errors import ServingError, invalid
from tritoncore.metrics.units import duration, spoken
from tritoncore.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="The model's folder, in its repository")
    add("--p99", type=duration, required=True, metavar="TIME", help="The target, such as 150ms")
    add(
        "--requests",
        type=Path,
        metavar="FILE",
        help="Requests to replay: JSON bodies, in a list or one a line, or perf_analyzer's "
        "--input-data. Without it they are made from the config",
    )
    add(
        "--shape",
        type=_shape,
        action="append",
        default=[],
        metavar="INPUT:DIMS",
        help="For requests that are made, such as IMAGE:3,224,224",
    )
    add("--max-instances", type=int, default=16, metavar="N", help="On each device")
    add("--measure", type=duration, default="2s", metavar="TIME", help="For each load")
    add("--output", type=Path, metavar="FILE", help="Write the whole config, as chosen, here")
    add("--cpu-budget", type=int, default=0, metavar="N", help="As for `tritoncore serve`")
    add(
        "--backend-directory",
        default=Settings().backend_directory,
        metavar="PATH",
        help="As for `tritoncore serve`",
    )


def run(options: argparse.Namespace) -> int:
    """1 if no setting meets the target."""
    logging.basicConfig(format="%(levelname)s: %(message)s")
    try:
        config, points = asyncio.run(_search(options))
        print("", *table(points, options.p99), "", *chart(points, options.p99), "", sep="\n")
        best = best_of(points, options.p99)
        if best is None:
            raise invalid(f"no setting has a p99 within {spoken(options.p99)}, even for one caller")
        chosen = best.setting.applied_to(config, options.p99)
        print(f"# For {best.per_second:,.1f} requests a second, with a p99 of {spoken(best.p99)}:")
        print(*config_lines(chosen), sep="\n")
        if options.output:
            options.output.write_text(text_format.MessageToString(chosen, as_utf8=True), "utf-8")
    except (ServingError, OSError) as error:
        _say(f"tritoncore tune: {error}")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _shape(text: str) -> tuple[str, list[int]]:
    name, _, dims = text.rpartition(":")
    if not (name and all(size.strip().isdecimal() for size in dims.split(","))):
        raise argparse.ArgumentTypeError(f"{text!r} is not like IMAGE:3,224,224")
    return name, [int(size) for size in dims.split(",")]


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


async def _search(options: argparse.Namespace) -> tuple[ModelConfig, list[Point]]:
    folder = Path(os.path.abspath(options.model))  # noqa: PTH100 (a link keeps its own name)
    if not folder.is_dir():
        raise invalid(f"there is no folder {options.model}; give the path of the model's folder")
    if not (options.p99 and options.measure and options.max_instances > 0 <= options.cpu_budget):
        raise invalid("--p99, --measure, --max-instances and --cpu-budget must be above 0")
    settings = Settings(
        model_repository=[str(folder.parent)],
        model_control_mode="explicit",
        load_on_demand=True,
        cpu_budget=options.cpu_budget,
        backend_directory=options.backend_directory,
    )
    engine = Engine(settings)
    try:
        await engine.start()
        _say(f"Loading '{folder.name}'")
        await engine.load_model(folder.name)
        config = deepcopy(engine.model(folder.name).config)
        search = Search(engine, config, _samples(options, config), options.p99, options.measure)
        cpus = cpu_budget(options.cpu_budget)
        return config, await _try_settings(search, options.max_instances, cpus)
    finally:
        await engine.stop()


def _samples(options: argparse.Namespace, config: ModelConfig) -> list[Sample]:
    if steps := [step.model_name for step in config.ensemble_scheduling.step]:
        raise invalid(f"an ensemble has no instances; tune its steps: {', '.join(steps)}")
    if config.HasField("sequence_batching"):
        raise invalid("a model with sequence_batching cannot be tuned from single requests")
    if options.requests:
        if options.shape:
            raise invalid("--shape is for requests that are made, not for those of --requests")
        return read_samples(options.requests, config)
    shapes = dict(options.shape)
    if guessed := [
        each.name for each in config.input if -1 in each.dims and each.name not in shapes
    ]:
        _say(f"Taking {VARIABLE_SIZE} for each -1 of {', '.join(guessed)}; see --shape")
    return make_samples(config, shapes)


async def _try_settings(search: Search, most: int, cpus: int) -> list[Point]:
    """Doubles the instances for as long as that helps."""
    points: list[Point] = []
    before = 0.0
    for instances in sorted({min(1 << power, most) for power in range(most.bit_length() + 1)}):
        for setting in search.settings(instances, cpus):
            try:
                async for point in search.sweep(setting):
                    points.append(point)
                    _say(
                        f"instances {instances}, threads {setting.threads or 'auto'}, callers "
                        f"{point.callers}: {point.per_second:,.1f}/s, p99 {spoken(point.p99)}"
                    )
            except ServingError as error:
                if not points:
                    raise
                _say(f"Stopping at {instances} instances: {error}")
                return points
        best = best_of(points, search.p99)
        if instances > 1 and (best is None or best.per_second < WORTHWHILE * before):
            break
        before = best.per_second if best else 0
    return points
