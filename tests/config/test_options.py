from dataclasses import dataclass
from types import SimpleNamespace
from typing import Annotated

import pytest

from tritoncore.backend import ModelConfig, Option, read_options
from tritoncore.config import validate_config
from tritoncore.config.options import ModelOptions
from tritoncore.plugins import Plugins
from tritoncore.settings import Settings


@dataclass
class BeamOptions:
    beams: Annotated[int, Option.whole_number(1)] = 1


BACKENDS = Plugins(
    "no.such.group",
    "backend",
    {"search": SimpleNamespace(MODEL_OPTIONS=BeamOptions), "plain": SimpleNamespace()},
)


def config_with(backend="plain", **options):
    parameters = {f"tritoncore.{name}": {"string_value": text} for name, text in options.items()}
    return ModelConfig(backend=backend, parameters=parameters)


@pytest.mark.parametrize(
    ("name", "spellings", "value"),
    [
        ("staged_batches", ["10", " 10 ", "+10", "010", "1_0"], 10),
        ("execute_timeout_secs", ["0.5", ".5", "5e-1", "0.50 "], 0.5),
        ("unload_before_reload", ["true", "True", "TRUE", "1"], True),
        ("unload_before_reload", ["false", "False", "0"], False),
        ("any_rank", ["a,b", " a , b,"], ("a", "b")),
    ],
)
def test_spellings(name, spellings, value):
    for text in spellings:
        assert getattr(ModelOptions.read(config_with(**{name: text}), Settings()), name) == value


def test_the_server_sets_what_the_model_does_not():
    settings = Settings(staged_batches=3, execute_timeout_secs=9)
    options = ModelOptions.read(config_with(staged_batches="0"), settings)
    assert (options.staged_batches, options.execute_timeout_secs) == (0, 9)


def test_a_backend_declares_and_reads_its_own():
    config = config_with("search", beams="4")
    assert validate_config(config, complete=False, backends=BACKENDS) == []
    assert read_options(BeamOptions, config) == BeamOptions(4)


@pytest.mark.parametrize(
    ("config", "severity", "words"),
    [
        (config_with("search", beams="0"), "error", "cannot be '0'; it takes a whole number"),
        (config_with("search", beam="2"), "error", "did you mean 'beams'"),
        (config_with("plain", beams="2"), "warning", "no effect outside Search models"),
        (config_with("python", isolate_gpu="1"), "warning", "'python' is not installed"),
    ],
)
def test_faults_in_a_backends_options(config, severity, words):
    (problem,) = validate_config(config, complete=False, backends=BACKENDS)
    assert problem.severity == severity
    assert words in str(problem)


def test_a_python_option_on_an_onnx_model_only_warns():
    (problem,) = validate_config(config_with("onnxruntime", isolate_gpu="true"), complete=False)
    assert problem.severity == "warning"
    assert problem.message == "'tritoncore.isolate_gpu' has no effect outside Python models"
