"""Other models, as an ensemble's step or a nested call finds them."""

from collections.abc import Awaitable, Sequence
from typing import Protocol

from tritoncore.config.schema import ModelConfig
from tritoncore.messages import InferRequest, OnResponse, Window
from tritoncore.metrics import ModelStats
from tritoncore.scheduling.job import Job
from tritoncore.scheduling.signature import Signature


class Model(Protocol):
    """`ServedModel` implements it."""

    stats: ModelStats
    signature: Signature
    decoupled: bool
    is_stateful: bool
    uses_gpu: bool
    reads_device_tensors: bool

    @property
    def labels(self) -> dict[str, list[str]]: ...

    @property
    def unready_reason(self) -> str: ...

    def accept(
        self,
        request: InferRequest,
        on_response: OnResponse,
        window: Window | None,
        parents: Sequence[Job],
        waiting_since: int = 0,
    ) -> Job: ...

    def continues(self, sequence_id: int | str) -> bool: ...

    def parts(self) -> tuple["Model", ...]: ...


class Models(Protocol):
    """The repository's look-ups. `namespace` is the caller's."""

    def find(self, name: str, version: str, namespace: str | None) -> Model: ...

    def choose(
        self, name: str, version: str, namespace: str | None, sequence_id: int | str
    ) -> Model:
        """For a request: unlike `find`, it follows a split of traffic."""

    def find_sequence(
        self, name: str, version: str, namespace: str | None, sequence_id: int | str
    ) -> Model | None: ...

    def load_on_demand(self, name: str) -> Awaitable[None] | None: ...

    def expected(self, name: str) -> tuple[ModelConfig, str, str] | None:
        """The config, version and namespace of a model that is being loaded, once they are read."""
