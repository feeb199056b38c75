"""Measurements, each a command: `python -m benchmarks.NAME --help`. See README.md here."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
