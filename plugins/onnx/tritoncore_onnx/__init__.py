"""The `onnxruntime` backend: serves `model.onnx` on the CPU or an NVIDIA GPU."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from tritoncore.backend import (
    Backend,
    BackendContext,
    Batch,
    InstanceContext,
    ModelContext,
    hookimpl,
)
from tritoncore_onnx.options import ModelOptions, apply_backend_config, invalid
from tritoncore_onnx.runner import Runner
from tritoncore_onnx.sessions import Sessions
from tritoncore_onnx.signature import describe

API_VERSION = 1

_FILENAME = "model.onnx"


class OnnxModel:
    """What the instances of one model version share."""

    def __init__(self, model: ModelContext) -> None:
        config = model.config
        if config.model_transaction_policy.decoupled:
            raise invalid("an ONNX model gives one response to a request; it cannot be decoupled")
        names = [config.default_model_filename or _FILENAME, *config.cc_model_filenames.values()]
        name = next((name for name in names if (model.directory / name).exists()), names[0])
        self.options = ModelOptions(model)
        self.graph = describe(model, _locate(model.directory / name), self.options)
        self.sessions = Sessions(self.options)
        self.running: set[OnnxInstance] = set()
        """The CPU instances that are executing. Each adds and removes itself, on its thread."""


class OnnxInstance:
    def __init__(self, instance: InstanceContext) -> None:
        model: OnnxModel = instance.model.state
        self._usual, self._crowded = (
            Runner(session, model.graph, model.options, instance.device_id)
            for session in model.sessions.open(instance, _locate(instance.model_file))
        )
        self._running = model.running if instance.device_id is None else set()
        self._cpus = instance.model.backend.cpu_budget

    def execute(self, requests: Batch) -> None:
        names = requests.output_names()
        on_device = all(request.device_outputs for request in requests)
        self._running.add(self)
        try:
            runner = self._crowded if len(self._running) >= self._cpus else self._usual
            requests.run(lambda inputs: runner.run(inputs, names, on_device=on_device))
        finally:
            self._running.discard(self)

    def close(self) -> None:
        """Frees the sessions now, on this thread, whoever still refers to the instance."""
        del self._usual, self._crowded


@hookimpl
@contextmanager
def tritoncore_backend(backend: BackendContext) -> Iterator[Backend]:
    yield Backend(
        state=apply_backend_config(backend),
        default_model_filename=_FILENAME,
        device_kinds=("CPU", "GPU"),
        default_cpu_instances=2,
        accepts_device_tensors=True,
    )


@hookimpl
@contextmanager
def tritoncore_model(model: ModelContext) -> Iterator[OnnxModel]:
    yield OnnxModel(model)


@hookimpl
def tritoncore_instance(instance: InstanceContext) -> closing[OnnxInstance]:
    return closing(OnnxInstance(instance))


def _locate(path: Path) -> Path:
    """A model with external weights may be a folder that holds the graph and its weights."""
    file = path / _FILENAME if path.is_dir() else path
    if not file.is_file():
        others = sorted(other.name for other in file.parent.glob("*.onnx"))
        advice = (
            f'; rename {others[0]}, or set default_model_filename: "{others[0]}"' if others else ""
        )
        raise invalid(f"there is no {file.name} in {file.parent}{advice}")
    return file
