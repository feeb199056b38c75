"""Where a model's files come from: a folder, a file, an upload, or a plugin's source."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import cast

from tritoncore.errors import invalid
from tritoncore.plugins import Plugins
from tritoncore.repository.stores.local import LocalStore
from tritoncore.repository.stores.single import FileStore
from tritoncore.sources import ModelStore

_SOURCES = Plugins("tritoncore.sources", "model source")
_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*):(//)?")


def open_store(location: str) -> ModelStore:
    scheme = _SCHEME.match(location)
    if os.path.isfile(location):  # noqa: PTH113 (an address may be too long for a path)
        return FileStore(location)
    # A folder's name may hold a colon too.
    if not scheme or (not scheme[2] and Path(location).is_dir()):
        return LocalStore(location)
    if (source := _SOURCES.load(scheme[1])) is None:
        fix = "; for hf:, run `pip install ./plugins/transformers`" * (scheme[1] == "hf")
        raise invalid(
            f"the model repository '{location}' must be a folder, or start with the scheme of an "
            f"installed model source: {', '.join(_SOURCES.names())}{fix}"
        )
    return cast("Callable[[str], ModelStore]", source)(location)
