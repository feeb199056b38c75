"""What `tritoncore tune` prints: a table, a chart, and the config lines."""

import math
from collections.abc import Iterator, Sequence
from string import ascii_uppercase

from google.protobuf import text_format

from tritoncore.cli.tune_search import THREADS, Point, best_of
from tritoncore.config.options import PREFIX
from tritoncore.config.schema import ModelConfig, ModelInstanceGroup
from tritoncore.metrics.units import spoken

_WIDTH, _HEIGHT = 60, 12


def _letters(points: Sequence[Point]) -> dict[object, str]:
    return dict(zip(dict.fromkeys(each.setting for each in points), ascii_uppercase, strict=False))


def table(points: Sequence[Point], p99: float) -> Iterator[str]:
    """Each setting at its best within the target, or else at its quickest."""
    yield "   Instances  Threads  Callers  Requests/s      p50      p99"
    for setting, letter in _letters(points).items():
        own = [each for each in points if each.setting == setting]
        point = best_of(own, p99) or min(own, key=lambda each: each.p99)
        yield (
            f"{letter}  {point.setting.instances:9}  {point.setting.threads or 'auto':>7}  "
            f"{point.callers:7}  {point.per_second:10,.1f} {spoken(point.p50):>8} "
            f"{spoken(point.p99):>8}{'  over the target' * (point.p99 > p99)}"
        )


def chart(points: Sequence[Point], p99: float) -> Iterator[str]:
    """The p99, on a logarithmic scale, against throughput. The target is the dotted line."""
    low = min(p99, *(each.p99 for each in points))
    span = math.log(max(p99, 2 * low, *(each.p99 for each in points)) / low)
    fastest = max(each.per_second for each in points)

    def row_of(secs: float) -> int:
        return round((_HEIGHT - 1) * math.log(secs / low) / span)

    rows = [["." if row == row_of(p99) else " "] * _WIDTH for row in range(_HEIGHT)]
    letters = _letters(points)
    for point in points:
        column = round((_WIDTH - 1) * point.per_second / fastest)
        rows[row_of(point.p99)][column] = letters[point.setting]
    yield f"{'p99':>8}"
    for row in reversed(range(_HEIGHT)):
        secs = p99 if row == row_of(p99) else low * math.exp(span * row / (_HEIGHT - 1))
        yield f"{spoken(secs):>8} |{''.join(rows[row])}".rstrip()
    yield f"{'':8} +{'-' * _WIDTH}"
    yield f"{'':8} 0{f'{fastest:,.0f} requests/s':>{_WIDTH}}"


def config_lines(config: ModelConfig) -> Iterator[str]:
    for group in config.instance_group:
        written = ModelInstanceGroup()
        written.CopyFrom(group)
        written.ClearField("name")
        yield f"instance_group {{ {text_format.MessageToString(written, as_one_line=True)} }}"
    for key in THREADS, f"{PREFIX}latency_target_ms":
        if key in config.parameters:
            value = config.parameters[key].string_value
            yield f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}'
