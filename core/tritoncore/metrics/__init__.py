"""One record of each request, read by Prometheus, the statistics extension and traces."""

from tritoncore.metrics.model_stats import FailureReason, ModelStats
from tritoncore.metrics.record import RequestRecord
from tritoncore.metrics.registry import Metrics

__all__ = ["FailureReason", "Metrics", "ModelStats", "RequestRecord"]
