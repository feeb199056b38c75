"""The built-in repository agent `checksum`. Each parameter maps "ALGORITHM:path" to a digest."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from tritoncore.backend import hookimpl
from tritoncore.errors import invalid
from tritoncore.repository.paths import inside

API_VERSION = 1

_ALGORITHMS = ("MD5", "SHA1", "SHA256", "SHA512")


@hookimpl
@contextmanager
def tritoncore_repository_agent(directory: Path, parameters: Mapping[str, str]) -> Iterator[None]:
    for key, expected in sorted(parameters.items()):
        algorithm, _, relative = key.partition(":")
        if algorithm.upper() not in _ALGORITHMS or not relative:
            raise invalid(
                f"the key '{key}' must be ALGORITHM:path, with one of {', '.join(_ALGORITHMS)}"
            )
        try:
            with inside(directory, relative, "a checksum's path").open("rb") as file:
                actual = hashlib.file_digest(file, algorithm.lower()).hexdigest()
        except OSError as error:
            raise invalid(f"cannot read '{relative}': {error.strerror}") from None
        if actual != expected.strip().lower():
            raise invalid(f"the {algorithm} checksum of '{relative}' is {actual}, not {expected}")
    yield
