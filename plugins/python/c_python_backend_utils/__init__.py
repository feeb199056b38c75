"""The name of Triton's compiled module, which some models import for its classes."""

from triton_python_backend_utils import *  # noqa: F403
from triton_python_backend_utils._metrics import MetricKind as MetricKind
from triton_python_backend_utils._request import MemoryType as MemoryType

COUNTER = MetricKind.COUNTER
GAUGE = MetricKind.GAUGE
HISTOGRAM = MetricKind.HISTOGRAM
