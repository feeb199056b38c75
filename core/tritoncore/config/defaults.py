"""What a config may leave unsaid: its backend, and Triton's default values."""

from collections.abc import Collection
from pathlib import PurePosixPath
from typing import NamedTuple

from tritoncore.config.problems import ConfigError, config_error, suggest
from tritoncore.config.schema import ModelConfig

ENSEMBLE = "ensemble"
DEFAULT_SEQUENCE_IDLE_MICROSECONDS = 1_000_000


class ModelFormat(NamedTuple):
    backend: str
    platform: str
    file_name: str


# In the order that Triton tries them. Those that we have no backend for are still
# recognised, so that the error can say what to do with such a model.
FORMATS = (
    ModelFormat("tensorflow", "tensorflow_savedmodel", "model.savedmodel"),
    ModelFormat("tensorflow", "tensorflow_graphdef", "model.graphdef"),
    ModelFormat("tensorrt", "tensorrt_plan", "model.plan"),
    ModelFormat("onnxruntime", "onnxruntime_onnx", "model.onnx"),
    ModelFormat("openvino", "", "model.xml"),
    ModelFormat("pytorch", "pytorch_libtorch", "model.pt"),
    ModelFormat("pytorch", "torch_export", "model.pt2"),
    ModelFormat("pytorch", "torch_aoti", "model.pt2"),
    ModelFormat("python", "", "model.py"),
)
BACKEND_OF_PLATFORM = {known.platform: known.backend for known in FORMATS if known.platform}


def is_ensemble(config: ModelConfig) -> bool:
    return config.platform == ENSEMBLE or config.HasField("ensemble_scheduling")


def resolve_backend(config: ModelConfig, file_names: Collection[str]) -> None:
    """Fill `backend`, `platform` and `default_model_filename` from whichever is known.

    `file_names` are those in a version folder. Set `config.name` first: a model named
    `NAME.BACKEND` is the last resort.
    """
    if is_ensemble(config):
        config.platform = config.platform or ENSEMBLE
        config.backend = ""
        return
    known = _format(config, file_names)
    if known is None:
        if config.backend:
            return
        known = _format_from_name(config, file_names)
    config.backend = config.backend or known.backend
    if known.backend == "pytorch" and config.runtime.endswith(".py"):
        return  # That runtime takes a file name for the name of its code.
    config.platform = config.platform or known.platform
    config.default_model_filename = config.default_model_filename or known.file_name


def _format(config: ModelConfig, file_names: Collection[str]) -> ModelFormat | None:
    if config.backend:
        candidates = [known for known in FORMATS if known.backend == config.backend]
        return max(
            candidates,
            key=lambda known: (known.platform == config.platform, known.file_name in file_names),
            default=None,
        )
    if config.platform:
        matches = (known for known in FORMATS if known.platform == config.platform)
    elif config.default_model_filename:
        suffix = PurePosixPath(config.default_model_filename).suffix
        matches = (known for known in FORMATS if known.file_name == f"model{suffix}")
    else:
        matches = (known for known in FORMATS if known.file_name in file_names)
    return next(matches, None)


def _format_from_name(config: ModelConfig, file_names: Collection[str]) -> ModelFormat:
    if config.platform:
        raise unknown_platform(config.platform)
    backend = config.name.partition(".")[2]
    if backend.isidentifier():
        named = (known for known in FORMATS if known.backend == backend)
        return next(named, ModelFormat(backend, "", f"model.{backend}"))

    found = ", ".join(sorted(file_names)[:10]) or "nothing"
    fix = 'name the model file model.onnx, model.plan, model.pt2 or model.py, or set backend: "..."'
    for name in sorted(file_names):
        if f"model{PurePosixPath(name).suffix}" in (known.file_name for known in FORMATS):
            fix = (
                f"rename {name} to model{PurePosixPath(name).suffix}, "
                f'or set default_model_filename: "{name}"'
            )
            break
    raise config_error(
        ("default_model_filename",),
        f"cannot tell which backend runs the model: the config names none, "
        f"and the version folder holds {found}",
        fix,
    )


def unknown_platform(platform: str) -> ConfigError:
    if any(known.backend == platform for known in FORMATS):
        fix = f'it is a backend: write backend: "{platform}"'
    else:
        fix = suggest(platform, [*BACKEND_OF_PLATFORM, ENSEMBLE])
    return config_error(("platform",), f"'{platform}' is not a platform", fix)


def apply_defaults(config: ModelConfig, name: str) -> None:
    """Fill in Triton's defaults, apart from instance groups. `name` is the model's folder."""
    if config.name and config.name != name:
        raise config_error(
            ("name",),
            f"the config names the model '{config.name}', but its folder is '{name}'",
            "rename either, or leave `name` out",
        )
    config.name = name

    if config.version_policy.WhichOneof("policy_choice") is None:
        config.version_policy.latest.num_versions = 1

    full_batch = [config.max_batch_size] if config.max_batch_size > 0 else []
    if config.HasField("dynamic_batching") and not config.dynamic_batching.preferred_batch_size:
        config.dynamic_batching.preferred_batch_size.extend(full_batch)
    if config.HasField("sequence_batching"):
        sequences = config.sequence_batching
        if not sequences.max_sequence_idle_microseconds:
            sequences.max_sequence_idle_microseconds = DEFAULT_SEQUENCE_IDLE_MICROSECONDS
        if sequences.HasField("oldest") and not sequences.oldest.preferred_batch_size:
            sequences.oldest.preferred_batch_size.extend(full_batch)

    if not is_ensemble(config):
        if not config.optimization.HasField("input_pinned_memory"):
            config.optimization.input_pinned_memory.enable = True
        if not config.optimization.HasField("output_pinned_memory"):
            config.optimization.output_pinned_memory.enable = True
