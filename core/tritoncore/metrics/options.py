"""The settings of `--metrics-config`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from tritoncore.errors import invalid
from tritoncore.settings import BOOLEANS


@dataclass(frozen=True, slots=True)
class MetricsOptions:
    counter_latencies: bool = True
    histogram_latencies: bool = True
    summary_latencies: bool = False
    summary_quantiles: tuple[float, ...] = (0.5, 0.9, 0.95, 0.99, 0.999)


def parse_options(config: Mapping[str, str]) -> MetricsOptions:
    known = [field.name for field in fields(MetricsOptions)]
    values: dict[str, Any] = {}
    for name, text in config.items():
        if name not in known:
            raise invalid(f"--metrics-config has no setting {name!r}; it has {', '.join(known)}")
        if name == "summary_quantiles":
            values[name] = _quantiles(text)
        elif text.lower() in BOOLEANS:
            values[name] = BOOLEANS[text.lower()]
        else:
            raise invalid(f"--metrics-config {name} must be true or false, not {text!r}")
    return MetricsOptions(**values)


def _quantiles(text: str) -> tuple[float, ...]:
    """Triton pairs each with a tolerated error. Ours are exact, which is within any."""
    try:
        pairs = [[float(part) for part in pair.split(":", 1)] for pair in text.split(",")]
        if all(0 <= value <= 1 for pair in pairs for value in pair):
            return tuple(sorted({pair[0] for pair in pairs}))
    except ValueError:
        pass
    raise invalid(
        "--metrics-config summary_quantiles takes QUANTILE:ERROR pairs between 0 and 1, "
        f"such as 0.5:0.05,0.99:0.001, not {text!r}"
    )
