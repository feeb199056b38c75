"""The instances, which run models with torch."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from importlib import import_module
from typing import Any

import torch

from tritoncore.backend import Instance, InstanceContext
from tritoncore_transformers.model import TRUST_FLAG
from tritoncore_transformers.runtime.loader import Loader
from tritoncore_transformers.values import invalid

# Each is imported only for its task, since its libraries take seconds and memory.
_INSTANCES = {
    "embed": ("runtime.embedding", "Embedder"),
    "rerank": ("runtime.classification", "Reranker"),
    "classify": ("runtime.classification", "TextClassifier"),
    "classify_image": ("runtime.classification", "ImageClassifier"),
    "transcribe": ("runtime.transcription", "Transcriber"),
    "generate": ("generation.instance", "Generator"),
}


@contextmanager
def open_instance(context: InstanceContext) -> Iterator[Instance]:
    loader = Loader(context)
    module, name = _INSTANCES[loader.model.task]
    make: Callable[[Loader], Any] = getattr(
        import_module(f"tritoncore_transformers.{module}"), name
    )
    # The switch holds for this thread, which is the one that runs `execute`.
    with torch.no_grad():
        try:
            instance = make(loader)
        except ValueError as error:
            if "trust_remote_code" not in str(error):
                raise
            raise invalid(
                f"it runs code of its own; if you trust that, pass {TRUST_FLAG}"
            ) from None
        with closing(loader):
            yield instance
