"""The flags of `tritoncore serve` that no frontend owns."""

import argparse
from typing import Any

from tritoncore import logs
from tritoncore.flags import Group, add_no_effect, add_refused, add_switch, integer, number
from tritoncore.settings import Settings

_DEFAULTS = Settings()
_NO_EFFECT = {
    "--pinned-memory-pool-byte-size": "that pool grows on demand, up to a fixed 256 MiB",
    "--cuda-memory-pool-byte-size": "each GPU's pool grows on demand",
    "--cuda-virtual-address-size": "implicit state grows without reserved addresses",
    "--buffer-manager-thread-count": "an instance copies its tensors on its own thread",
    "--enable-peer-access": "the server does not turn on peer access between GPUs",
    "--model-load-gpu-limit": "GPU memory use is not checked before a load",
    "--host-policy": "instances are not pinned; confine the server with numactl or taskset",
    "--repoagent-directory": "repository agents are Python plugins, found by entry point",
    "--cache-directory": "the local cache is built in",
}
_CLOUD_ENDPOINTS = {
    "sagemaker": ("SageMaker", "address", "port", "safe-port-range", "thread-count"),
    "vertex-ai": ("Vertex AI", "port", "thread-count", "default-model"),
}


def add_core_flags(parser: argparse.ArgumentParser) -> None:
    _add_repository(parser.add_argument_group("model repository"))
    _add_server(parser.add_argument_group("server"))
    _add_scheduling(parser.add_argument_group("scheduling and memory"))
    _add_backends(parser.add_argument_group("backends and devices"))
    _add_logging(parser.add_argument_group("logging"))
    _add_monitoring(parser.add_argument_group("metrics and tracing"))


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


def _default(flag: str) -> Any:
    return getattr(_DEFAULTS, flag.removeprefix("--").replace("-", "_"))


def _switch(group: Group, flag: str, help: str) -> None:
    add_switch(group, flag, _default(flag), help)


def _value(group: Group, flag: str, type: Any, metavar: str, help: str) -> None:
    group.add_argument(flag, type=type, default=_default(flag), metavar=metavar, help=help)


def _seconds(group: Group, flag: str, help: str) -> None:
    _value(group, flag, number, "SECS", help)


def _choice(group: Group, flag: str, choices: tuple[str, ...], help: str) -> None:
    group.add_argument(flag, type=str.lower, choices=choices, default=_default(flag), help=help)


def _repeated(group: Group, flag: str, metavar: str, help: str, *aliases: str) -> None:
    group.add_argument(
        flag, *aliases, action="append", default=[], metavar=metavar, help=f"{help} Repeatable."
    )


def _add_repository(group: Group) -> None:
    _repeated(
        group,
        "--model-repository",
        "PATH",
        "A folder of models, or an address: s3://, gs://, as:// or a plugin's. Required.",
        "--model-store",
    )
    _choice(
        group,
        "--model-control-mode",
        ("none", "poll", "explicit"),
        "Load every model once, follow changes to the repository, or load on request.",
    )
    _repeated(group, "--load-model", "NAME", "In explicit mode, load this at start-up; * is all.")
    _seconds(group, "--repository-poll-secs", "In poll mode, how often to look.")
    _switch(group, "--exit-on-error", "Exit if a model fails to load at start-up.")
    _switch(group, "--strict-readiness", "Report ready only while every model is.")
    _switch(group, "--disable-auto-complete-config", "Require complete config files.")
    _value(
        group,
        "--model-config-name",
        str,
        "NAME",
        "Prefer a model's configs/NAME.pbtxt to its config.pbtxt.",
    )
    _switch(group, "--model-namespacing", "Let models in different repositories share a name.")
    _value(group, "--model-load-thread-count", integer(1), "N", "How many models load at once.")
    _value(group, "--model-load-retry-count", integer(), "N", "How often to retry a failed load.")
    _seconds(
        group,
        "--model-drain-timeout-secs",
        "How long a replaced or unloaded model may take to finish its requests and sequences.",
    )
    _switch(
        group,
        "--allow-model-upload",
        "In explicit mode, let a load request carry model files, which can run code.",
    )
    _switch(group, "--load-on-demand", "In explicit mode, load a model at its first request.")
    _seconds(
        group,
        "--unload-idle-secs",
        "Unload a model that has had no work for this long; 0 never does.",
    )


def _add_server(group: Group) -> None:
    _value(group, "--id", str, "NAME", "The name in the server's metadata.")
    _seconds(
        group, "--exit-timeout-secs", "The longest a shutdown may take, the exit delay included."
    )
    _seconds(
        group,
        "--exit-delay-secs",
        "After SIGTERM, report not ready and keep serving for this long.",
    )
    _seconds(
        group,
        "--execute-timeout-secs",
        "Fail a batch that runs for longer than this; 0 is no limit.",
    )


def _add_scheduling(group: Group) -> None:
    _choice(
        group,
        "--rate-limit",
        ("off", "execution_count"),
        "Whether instances wait for the resources that their configs name.",
    )
    _repeated(
        group,
        "--rate-limit-resource",
        "NAME:COUNT[:DEVICE]",
        "How much of a resource there is; otherwise the most that one instance needs.",
    )
    _value(
        group,
        "--staged-batches",
        integer(),
        "N",
        "How many batches a model forms ahead of its instances. (default: twice their number)",
    )
    window = _DEFAULTS.stream_window
    for flag, default, metavar, what in [
        ("--stream-window-count", window.count, "N", "responses"),
        ("--stream-window-bytes", window.nbytes, "BYTES", "bytes"),
    ]:
        help = f"How many {what} of one stream may be unread before its model waits."
        group.add_argument(flag, type=integer(1), default=default, metavar=metavar, help=help)
    _seconds(
        group,
        "--stalled-reader-timeout-secs",
        "Cancel a stream whose window has been full for this long; 0 never does.",
    )
    _value(
        group,
        "--max-held-bytes",
        integer(1),
        "BYTES",
        "Refuse new requests while those held add up to this size.",
    )
    _repeated(group, "--cache-config", "local,size=BYTES", "Turn on the response cache.")
    add_switch(
        group, "--allow-client-shm", False, "Let clients register system and CUDA shared memory."
    )


def _add_backends(group: Group) -> None:
    _repeated(
        group, "--backend-config", "[BACKEND,]KEY=VALUE", "A setting for one backend, or for all."
    )
    _value(group, "--backend-directory", str, "PATH", "Where to find Python-based backends.")
    _value(
        group,
        "--cpu-budget",
        integer(),
        "CPUS",
        "How many CPUs to size thread pools for; 0 reads the affinity mask and cgroup quota.",
    )
    _switch(group, "--gpu-fallback-to-cpu", "Without a GPU, run KIND_GPU groups on the CPU.")
    _value(group, "--min-supported-compute-capability", number, "X.Y", "Leave older GPUs unused.")


def _add_logging(group: Group) -> None:
    group.add_argument(
        "--log-verbose",
        type=_verbosity,
        nargs="?",
        const=1,
        default=0,
        metavar="LEVEL",
        help="1 or more also logs verbose messages.",
    )
    for level in ("info", "warning", "error"):
        add_switch(group, f"--log-{level}", True, f"Log {level} messages.")
    group.add_argument(
        "--log-format", choices=logs.FORMATS, default="default", help="How each record is written."
    )
    group.add_argument("--log-file", default="", metavar="PATH", help="Log here, not to stderr.")


def _verbosity(text: str) -> int:
    """Scripts written for older Tritons give this flag as a boolean."""
    return integer()({"true": "1", "false": "0"}.get(text.lower(), text))


def _add_monitoring(group: Group) -> None:
    _switch(group, "--allow-metrics", "Serve Prometheus metrics.")
    _switch(group, "--allow-gpu-metrics", "Include the GPUs' readings.")
    _switch(group, "--allow-cpu-metrics", "Include the CPU's and the memory's readings.")
    _value(group, "--metrics-interval-ms", number, "MS", "How long a reading is reused.")
    _repeated(
        group,
        "--metrics-config",
        "KEY=VALUE",
        "counter_latencies (true), histogram_latencies (true), summary_latencies (false) or "
        "summary_quantiles.",
    )
    _repeated(
        group,
        "--trace-config",
        "[MODE,]KEY=VALUE",
        "level (OFF), rate (1000), count (-1) or mode (triton); for triton, file or "
        "log-frequency; for opentelemetry, url, resource, bsp_max_queue_size, "
        "bsp_schedule_delay or bsp_max_export_batch_size.",
    )
