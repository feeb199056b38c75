"""The flags of `tritoncore serve` that no frontend owns."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import Field, fields
from typing import Any, Literal, get_args, get_origin

from tritoncore.flags import add_no_effect, add_refused, add_switch, integer, number
from tritoncore.logs import LogSettings
from tritoncore.messages import Window
from tritoncore.settings import Settings

# Each flag's type and default are those of the field of its name, in `Settings` or `LogSettings`.
_FLAGS = {
    "model repository": {
        "--model-repository PATH": "A folder of models, or an address: s3://, gs://, as:// or a "
        "plugin's.",
        "--model-control-mode": "Load every model once, follow changes to the repository, or load "
        "on request.",
        "--load-model NAME": "In explicit mode, load this at start-up; * is all.",
        "--repository-poll-secs SECS": "In poll mode, how often to look.",
        "--exit-on-error": "Exit if a model fails to load at start-up.",
        "--strict-readiness": "Report ready only while every model is.",
        "--disable-auto-complete-config": "Require complete config files.",
        "--model-config-name NAME": "Prefer a model's configs/NAME.pbtxt to its config.pbtxt.",
        "--model-namespacing": "Let models in different repositories share a name.",
        "--model-load-thread-count N": "How many models load at once.",
        "--model-load-retry-count N": "How often to retry a failed load.",
        "--model-drain-timeout-secs SECS": "How long a replaced or unloaded model may take to "
        "finish its requests and sequences.",
        "--allow-model-upload": "In explicit mode, let a load request carry model files, which can "
        "run code.",
        "--load-on-demand": "In explicit mode, load a model at its first request.",
        "--unload-idle-secs SECS": "Unload a model that has had no work for this long; 0 never "
        "does.",
    },
    "server": {
        "--id NAME": "The name in the server's metadata.",
        "--exit-timeout-secs SECS": "The longest a shutdown may take, the exit delay included.",
        "--exit-delay-secs SECS": "After SIGTERM, report not ready and keep serving for this long.",
        "--execute-timeout-secs SECS": "Fail a batch that runs for longer than this; 0 is no "
        "limit.",
    },
    "scheduling and memory": {
        "--rate-limit": "Whether instances wait for the resources that their configs name.",
        "--rate-limit-resource NAME:COUNT[:DEVICE]": "How much of a resource there is; otherwise "
        "the most that one instance needs.",
        "--staged-batches N": "How many batches a model forms ahead of its instances. (default: "
        "twice their number)",
        "--stream-window-count N": "How many responses of one stream may be unread before its "
        "model waits.",
        "--stream-window-bytes BYTES": "How many bytes of one stream may be unread before its "
        "model waits.",
        "--stalled-reader-timeout-secs SECS": "Cancel a stream whose window has been full for this "
        "long; 0 never does.",
        "--max-held-bytes BYTES": "Refuse new requests while those held add up to this size; "
        "by default a quarter of the container's memory, up to 4 GiB.",
        "--cache-config local,size=BYTES": "Turn on the response cache.",
        "--allow-client-shm": "Let clients register system and CUDA shared memory.",
    },
    "backends and devices": {
        "--backend-config [BACKEND,]KEY=VALUE": "A setting for one backend, or for all.",
        "--backend-directory PATH": "Where to find Python-based backends.",
        "--cpu-budget CPUS": "How many CPUs to size thread pools for; 0 reads the affinity mask "
        "and cgroup quota.",
        "--gpu-fallback-to-cpu": "Without a GPU, run KIND_GPU groups on the CPU.",
        "--min-supported-compute-capability X.Y": "Leave older GPUs unused.",
        "--pinned-memory-pool-byte-size BYTES": "The most page-locked memory in each process.",
        "--cuda-memory-pool-byte-size GPU:BYTES": "The idle memory that a process may keep on a "
        "GPU as its pool grows; 256 MiB unless given.",
        "--enable-peer-access": "Copy straight from one GPU to another, where the cards can.",
    },
    "logging": {
        "--log-verbose LEVEL": "1 or more also logs verbose messages.",
        "--log-info": "Log info messages.",
        "--log-warning": "Log warning messages.",
        "--log-error": "Log error messages.",
        "--log-format": "How each record is written.",
        "--log-file PATH": "Log here, not to stderr.",
    },
    "metrics and tracing": {
        "--allow-metrics": "Serve Prometheus metrics.",
        "--allow-gpu-metrics": "Include the GPUs' readings.",
        "--allow-cpu-metrics": "Include the CPU's and the memory's readings.",
        "--metrics-interval-ms MS": "How long a reading is reused.",
        "--metrics-config KEY=VALUE": "counter_latencies (true), histogram_latencies (true), "
        "summary_latencies (false) or summary_quantiles.",
        "--trace-config [MODE,]KEY=VALUE": "level (OFF), rate (1000), count (-1) or mode (triton); "
        "for triton, file or log-frequency; for opentelemetry, url, resource, bsp_max_queue_size, "
        "bsp_schedule_delay or bsp_max_export_batch_size.",
    },
}
_NO_EFFECT = {
    "--cuda-virtual-address-size": "implicit state grows without reserved addresses",
    "--buffer-manager-thread-count": "an instance copies its tensors on its own thread",
    "--model-load-gpu-limit": "GPU memory use is not checked before a load",
    "--host-policy": "instances are not pinned; confine the server with numactl or taskset",
    "--repoagent-directory": "repository agents are Python plugins, found by entry point",
    "--cache-directory": "the local cache is built in",
}
_CLOUD_ENDPOINTS = {
    "sagemaker": ("SageMaker", "address", "port", "safe-port-range", "thread-count"),
    "vertex-ai": ("Vertex AI", "port", "thread-count", "default-model"),
}


def _verbosity(text: str) -> int:
    """Scripts written for older Tritons give this flag as a boolean."""
    return integer()({"true": "1", "false": "0"}.get(text.lower(), text))


def _gpu_and_bytes(text: str) -> tuple[int, int]:
    gpu, colon, size = text.partition(":")
    if not colon:
        raise argparse.ArgumentTypeError(f"expected GPU:BYTES, as in 0:67108864, not {text!r}")
    return integer()(gpu), integer()(size)


# For the flags that have no field of their own, or take less than its type allows.
_EXCEPTIONS: dict[str, dict[str, Any]] = {
    "--model-load-thread-count": {"type": integer(1)},
    "--cuda-memory-pool-byte-size": {"type": _gpu_and_bytes},
    "--max-held-bytes": {"type": integer(1)},
    "--stream-window-count": {"type": integer(1), "default": Window().count},
    "--stream-window-bytes": {"type": integer(1), "default": Window().nbytes},
    "--cache-config": {"action": "append", "default": []},
    "--log-verbose": {"type": _verbosity, "nargs": "?", "const": 1, "default": 0},
    "--log-format": {"type": str},
}


def add_core_flags(parser: argparse.ArgumentParser) -> None:
    by_name = {field.name: field for field in (*fields(Settings), *fields(LogSettings))}
    for title, flags in _FLAGS.items():
        group = parser.add_argument_group(title)
        for usage, help in flags.items():
            flag, _, metavar = usage.partition(" ")
            field = by_name.get(flag.removeprefix("--").replace("-", "_"))
            if field and field.type is bool:
                add_switch(group, flag, bool(field.default), help)
                continue
            options = (_options_for(field) if field else {}) | _EXCEPTIONS.get(flag, {})
            help += " Repeatable." if "action" in options else ""
            aliases = ["--model-store"] if flag == "--model-repository" else []
            group.add_argument(flag, *aliases, metavar=metavar or None, help=help, **options)


def _options_for(field: Field[Any]) -> dict[str, Any]:
    if get_origin(field.type) in (Sequence, Mapping):
        return {"action": "append", "default": []}
    if get_origin(field.type) is Literal:
        return {"type": str.lower, "choices": get_args(field.type), "default": field.default}
    parsers: dict[Any, Any] = {str: str, float: number, int: integer(), int | None: integer()}
    return {"type": parsers[field.type], "default": field.default}


def add_legacy_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("older spellings")
    add_switch(group, "--strict-model-config", False, "Same as --disable-auto-complete-config.")
    for flag, dest, prefix, metavar in [
        ("--response-cache-byte-size", "cache_config", "local,size=", "BYTES"),
        ("--trace-file", "trace_config", "triton,file=", "PATH"),
        ("--trace-log-frequency", "trace_config", "triton,log-frequency=", "N"),
        ("--trace-level", "trace_config", "level=", "LEVEL"),
        ("--trace-rate", "trace_config", "rate=", "N"),
        ("--trace-count", "trace_config", "count=", "N"),
    ]:
        group.add_argument(
            flag,
            dest=dest,
            action="append",
            type=prefix.__add__,
            metavar=metavar,
            help=f"Same as --{dest.replace('_', '-')} {prefix}{metavar}.",
        )

    group = parser.add_argument_group("tritonserver flags that do nothing here")
    for flag, why in _NO_EFFECT.items():
        add_no_effect(group, flag, why)
    for prefix, (product, *settings) in _CLOUD_ENDPOINTS.items():
        why = f"there is no {product} endpoint"
        add_refused(group, f"--allow-{prefix}", why)
        for setting in settings:
            add_no_effect(group, f"--{prefix}-{setting}", why)
