"""The `pytorch` backend: TorchScript, exported programs, AOTInductor packages and `nn.Module`s.

The server imports this module too. Only the hooks that run in a host import torch.
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib.util import find_spec

from tritoncore.backend import (
    Backend,
    BackendContext,
    Instance,
    InstanceContext,
    ModelContext,
    hookimpl,
)
from tritoncore.backend.cuda import TORCH_TRIAL, Pipeline, release_idle_memory
from tritoncore_pytorch.files import CODE_FILE, locate
from tritoncore_pytorch.options import Options, Parameters, invalid, usual_process

API_VERSION = 1
MODEL_OPTIONS = Options
PROCESS = usual_process
GPU_TRIAL = TORCH_TRIAL
RUNTIMES = (CODE_FILE,)


@hookimpl
@contextmanager
def tritoncore_backend(backend: BackendContext) -> Iterator[Backend]:
    if not find_spec("torch"):
        raise invalid("the pytorch backend needs torch; install the build that suits this machine")
    from tritoncore_pytorch.threads import Crowd

    yield Backend(
        state=Crowd(backend.cpu_budget),
        device_kinds=("CPU", "GPU", "MODEL"),
        accepts_device_tensors=True,
        gpu_trial=GPU_TRIAL,
    )


@hookimpl
def tritoncore_check(model: ModelContext) -> None:
    Parameters.read(model)
    locate(model)


@hookimpl
@contextmanager
def tritoncore_model(model: ModelContext) -> Iterator[object]:
    from tritoncore_pytorch.model import TorchModel

    with closing(TorchModel(model)) as opened:
        opened.prepare()
        yield opened


@hookimpl
@contextmanager
def tritoncore_instance(instance: InstanceContext) -> Iterator[Instance]:
    from tritoncore_pytorch.instance import TorchInstance

    with ExitStack() as stack:
        pipeline = None
        if instance.kind == "GPU":
            stack.callback(release_idle_memory)
            # What torch.compile captures is lost if another thread allocates meanwhile.
            overlaps = not instance.model.config.runtime.endswith(".py")
            pipeline = stack.enter_context(closing(Pipeline(instance, overlaps=overlaps)))
        opened = stack.enter_context(closing(TorchInstance(instance, pipeline)))
        if pipeline:
            stack.callback(pipeline.close)  # Its threads end before the program does.
        yield pipeline.serve(opened.execute) if pipeline else opened
