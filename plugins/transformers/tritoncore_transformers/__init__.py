"""The `transformers` backend: serves a Hugging Face model for the task that its files name.

The server imports this package too, for `source` and `routes`. Only `runtime` and `generation`
import torch, in the model's own process.
"""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from tritoncore.backend import (
    Backend,
    BackendContext,
    Instance,
    InstanceContext,
    ModelContext,
    hookimpl,
)
from tritoncore.backend.cuda import TORCH_TRIAL
from tritoncore_transformers.model import HubModel, trusts_remote_code
from tritoncore_transformers.options import Options

API_VERSION = 1
GPU_TRIAL = TORCH_TRIAL
MODEL_OPTIONS = Options
# These models run Python for every layer, so two in one process would wait for each other's GIL.
PROCESS = "own"


@hookimpl
@contextmanager
def tritoncore_backend(backend: BackendContext) -> Iterator[Backend]:
    yield Backend(
        state=trusts_remote_code(backend), device_kinds=("CPU", "GPU"), gpu_trial=GPU_TRIAL
    )


@hookimpl
@contextmanager
def tritoncore_model(model: ModelContext) -> Iterator[HubModel]:
    yield HubModel.open(model)


@hookimpl
def tritoncore_instance(instance: InstanceContext) -> AbstractContextManager[Instance]:
    # A run is hundreds of short parallel steps. torch's threads wait for the next one awake, but
    # only for that long, so that they leave the cores to other models. It is read at import.
    if not instance.model.backend.has_one_model:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    from tritoncore_transformers.runtime import open_instance

    return open_instance(instance)
