import subprocess
import sys
from dataclasses import replace

import pytest

from tests.cli.parsing import parse, settings_from
from tritoncore.cli.options import idle_flag_warnings
from tritoncore.errors import ServingError
from tritoncore.flags import no_effect_warnings
from tritoncore.messages import Window
from tritoncore.settings import ResourceLimit, Settings

REPOSITORY = "--model-repository=models"
# From `tritonserver --help` of release 2.51, and those that later releases added.
TRITON_FLAGS = """
id exit-timeout-secs log-verbose log-info log-warning log-error log-format log-file model-store
model-repository exit-on-error disable-auto-complete-config strict-readiness model-control-mode
repository-poll-secs load-model model-config-name model-load-thread-count model-load-retry-count
model-namespacing enable-peer-access allow-http http-address http-port reuse-http-port
http-header-forward-pattern http-thread-count http-restricted-api allow-grpc grpc-address grpc-port
reuse-grpc-port grpc-header-forward-pattern grpc-infer-allocation-pool-size grpc-use-ssl
grpc-use-ssl-mutual grpc-server-cert grpc-server-key grpc-root-cert
grpc-infer-response-compression-level grpc-keepalive-time grpc-keepalive-timeout
grpc-keepalive-permit-without-calls grpc-http2-max-pings-without-data
grpc-http2-min-recv-ping-interval-without-data grpc-http2-max-ping-strikes grpc-max-connection-age
grpc-max-connection-age-grace grpc-restricted-protocol allow-sagemaker sagemaker-port
sagemaker-safe-port-range sagemaker-thread-count allow-vertex-ai vertex-ai-port
vertex-ai-thread-count vertex-ai-default-model allow-metrics allow-gpu-metrics allow-cpu-metrics
metrics-address metrics-port metrics-interval-ms metrics-config trace-config backend-directory
backend-config repoagent-directory cache-config cache-directory rate-limit rate-limit-resource
pinned-memory-pool-byte-size cuda-memory-pool-byte-size cuda-virtual-address-size
min-supported-compute-capability buffer-manager-thread-count host-policy model-load-gpu-limit
strict-model-config response-cache-byte-size trace-file trace-level trace-rate trace-count
trace-log-frequency http-max-input-size grpc-infer-thread-count grpc-max-response-pool-size
allow-client-shm
"""


def test_help_has_every_triton_flag_in_groups_with_defaults(capsys):
    with pytest.raises(SystemExit):
        parse("--help")
    words = capsys.readouterr().out.replace(",", " ").split()
    assert {f"--{name}" for name in TRITON_FLAGS.split()} - set(words) == set()
    text = " ".join(words)
    assert "model repository: --model-repository" in text
    assert "How many models load at once. (default: 4)" in text
    assert "fails to load at start-up. (default: true)" in text


def test_defaults_are_those_of_the_embedded_server():
    settings = settings_from(REPOSITORY)
    assert (
        replace(
            settings,
            model_repository=(),
            load_model=(),
            rate_limit_resource=(),
            cuda_memory_pool_byte_size=(),
        )
        == Settings()
    )
    assert list(idle_flag_warnings(settings)) == []


@pytest.mark.parametrize(
    ("flags", "field", "expected"),
    [
        ("--model-store other", "model_repository", ["models", "other"]),
        ("--exit-on-error=0", "exit_on_error", False),
        ("--exit-on-error OFF", "exit_on_error", False),
        ("--model-namespacing", "model_namespacing", True),
        ("--model-control-mode EXPLICIT", "model_control_mode", "explicit"),
        ("--strict-model-config=true", "disable_auto_complete_config", True),
        ("--disable-auto-complete-config", "disable_auto_complete_config", True),
        ("--cache-config local,size=4096", "response_cache_bytes", 4096),
        ("--response-cache-byte-size 12", "response_cache_bytes", 12),
        ("--stream-window-count 2 --stream-window-bytes 3", "stream_window", Window(2, 3)),
        ("--staged-batches 0", "staged_batches", 0),
        (
            "--rate-limit-resource a:1 --rate-limit-resource b:2:0",
            "rate_limit_resource",
            [ResourceLimit("a", 1), ResourceLimit("b", 2, 0)],
        ),
        (
            "--backend-config onnx,a=b,c=d --backend-config size=1,2",
            "backend_config",
            {"onnx": {"a": "b,c=d"}, "": {"size": "1,2"}},
        ),
        (
            "--metrics-config summary_quantiles=0.5:0.1,0.9:0.1",
            "metrics_config",
            {"summary_quantiles": "0.5:0.1,0.9:0.1"},
        ),
        (
            "--trace-level TENSORS --trace-config level=TIMESTAMPS --trace-file t --trace-count=-1",
            "trace_config",
            {"": {"level": "TENSORS,TIMESTAMPS", "count": "-1"}, "triton": {"file": "t"}},
        ),
        (
            "--trace-config opentelemetry,resource=a=1,2 --trace-config opentelemetry,resource=b=3",
            "trace_config",
            {"opentelemetry": {"resource.a": "1,2", "resource.b": "3"}},
        ),
    ],
)
def test_flag_reaches_its_setting(flags, field, expected):
    assert getattr(settings_from(REPOSITORY, *flags.split()), field) == expected


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--model-repo=x", "unknown flag --model-repo; did you mean --model-repository?"),
        ("--exit-on-error=maybe", "--exit-on-error: expected true or false, not 'maybe'"),
        ("--model-load-thread-count=0", "expected a whole number of at least 1, not '0'"),
        ("--exit-timeout-secs=nan", "expected a number of at least 0, not 'nan'"),
        ("--allow-sagemaker=true", "--allow-sagemaker: not supported"),
        ("--allow-vertex-ai", "--allow-vertex-ai: not supported"),
    ],
)
def test_bad_flag_gets_one_line(capsys, flag, message):
    with pytest.raises(SystemExit, match="2"):
        parse(REPOSITORY, flag)
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_mistyped_flag_does_not_show_its_key(capsys):
    with pytest.raises(SystemExit):
        parse(REPOSITORY, "--http-restricted-apis=logging:key=sesame")
    assert "sesame" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--load-model a", "needs --model-control-mode=explicit"),
        ("--model-control-mode explicit --load-model * --load-model a", "the only --load-model"),
        ("--cache-config redis,host=cache", "no 'redis' cache"),
        ("--cache-config local,size=-1", "takes local,size=BYTES"),
        ("--rate-limit-resource oven", "takes NAME:COUNT"),
        ("--backend-config python", r"takes \[BACKEND,\]KEY=VALUE"),
        ("--model-config-name ../x", "plain name"),
        ("--exit-delay-secs 30", "less than --exit-timeout-secs"),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, message):
    with pytest.raises(ServingError, match=message):
        settings_from(REPOSITORY, *flags.split())


def test_each_gpu_has_its_own_pool_size():
    flags = ["--cuda-memory-pool-byte-size=0:1", "--cuda-memory-pool-byte-size", "1:2"]
    assert dict(settings_from(REPOSITORY, *flags).cuda_memory_pool_byte_size) == {0: 1, 1: 2}


def test_flag_without_effect_is_warned_about_once_and_by_name():
    flags = ["--cuda-virtual-address-size=0:1", "--cuda-virtual-address-size", "1:1"]
    (warning,) = no_effect_warnings(parse(REPOSITORY, *flags, "--allow-sagemaker=false"))
    assert warning.startswith("--cuda-virtual-address-size has no effect: ")


@pytest.mark.parametrize(
    "flag",
    ["--repository-poll-secs=1", "--rate-limit-resource=a:1", "--trace-config=opentelemetry,url=u"],
)
def test_flag_that_needs_another_is_warned_about(flag):
    (warning,) = idle_flag_warnings(settings_from(REPOSITORY, flag))
    assert warning.startswith(flag.partition("=")[0])


def test_serve_imports_no_other_command_and_no_optional_library():
    code = "import sys, tritoncore.cli.serve; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "tritoncore.engine" in modules
    assert not modules & {"tritoncore.cli.check", "tritoncore.cli.doctor", "opentelemetry"}
