"""Opens ONNX Runtime sessions."""

from pathlib import Path
from typing import Any, TypeAlias

from tritoncore.backend import Code, ServingError
from tritoncore_onnx.files import read_model_file
from tritoncore_onnx.library import advise_on_cuda, ort, preload_cuda, preload_tensorrt
from tritoncore_onnx.options import CUDA, OPENVINO, TENSORRT, ModelOptions

Session: TypeAlias = Any


def open_session(
    path: Path,
    options: ModelOptions,
    threads: int,
    device_id: int | None = None,
    *,
    cuda_graphs: bool = False,
) -> Session:
    """Gives a session that has every provider asked for, or raises."""
    providers = options.providers(device_id, cuda_graphs=cuda_graphs)
    _require([name for name, _ in providers], ort.get_available_providers())
    if device_id is not None:
        preload_cuda()
    if TENSORRT in dict(providers):
        preload_tensorrt()
    file = read_model_file(path)
    try:
        session_options = options.for_session(threads)
        with file.source(session_options) as source:
            # With its fallback on, ONNX Runtime answers a provider's error by moving to the CPU.
            session = ort.InferenceSession(source, session_options, providers, enable_fallback=0)
    except Exception as error:  # ONNX Runtime's errors have no closer base.
        where = "" if device_id is None else f" on GPU {device_id}"
        raise ServingError(f"ONNX Runtime cannot load {path.name}{where}: {error}") from None
    # Even with it off, a provider whose libraries are missing is dropped without an error.
    _require([name for name, _ in providers], session.get_providers())
    return session


def _require(wanted: list[str], present: list[str]) -> None:
    if CUDA in wanted and CUDA not in present:
        missing, advice = "CUDA", advise_on_cuda()
    elif TENSORRT in wanted and TENSORRT not in present:
        missing, advice = "TensorRT", "it needs TensorRT 10: pip install 'tensorrt>=10.1,<11'"
    elif OPENVINO in wanted and OPENVINO not in present:
        missing, advice = "OpenVINO", "install onnxruntime-openvino, or remove the accelerator"
    else:
        return
    raise ServingError(
        f"ONNX Runtime's {missing} provider did not load: {advice}", Code.UNAVAILABLE
    )
