"""What the scheduler knows about a request that has ended."""

from typing import Protocol


class RequestRecord(Protocol):
    """The times are from `time.monotonic_ns`, and in this order for a request that succeeded:

        accepted -queue- started -input- compute_start -infer- compute_end -output- finished  ended

    A request that failed has 0 for each point that it did not reach.
    """

    @property
    def id(self) -> str: ...

    @property
    def rows(self) -> int: ...

    @property
    def gpu_uuid(self) -> str:
        """Of the instance that ran it; empty on the CPU."""

    @property
    def cache_hit(self) -> bool: ...

    @property
    def accepted_ns(self) -> int: ...

    @property
    def started_ns(self) -> int: ...

    @property
    def compute_start_ns(self) -> int: ...

    @property
    def compute_end_ns(self) -> int: ...

    @property
    def finished_ns(self) -> int: ...

    @property
    def ended_ns(self) -> int: ...
