"""Which differences between two fingerprints are changes to a model."""

import re

from tritoncore.repository.folders import CONFIG_FILE, is_version
from tritoncore.sources import Fingerprint

# What editors, desktops, file servers and loggers leave, as any part of a path.
_LITTER = re.compile(
    r"\..+\.(sw[a-px]|kate-swp)|.+~|4913|\#.+\#|\.\#.+|\.~lock\..+|.+___jb_(tmp|old)___"
    r"|\.(goutputstream-|nfs|fuse_hidden|_).+|\.(DS_Store|directory|git|idea|vscode)"
    r"|\.(ipynb_checkpoints|\w+_cache)|Thumbs\.db|[dD]esktop\.ini|__MACOSX|@eaDir"
    r"|.+\.log(\.[\d_.-]+)?(\.gz)?|nohup\.out"
)


def changed_paths(old: Fingerprint, new: Fingerprint) -> set[str]:
    return {
        path
        for path in old.keys() | new.keys()
        if (path in old, old.get(path)) != (path in new, new.get(path))
        and not any(map(_LITTER.fullmatch, path.split("/")))
    }


def is_config(path: str) -> bool:
    return path == CONFIG_FILE or (path.startswith("configs/") and path.endswith((".pbtxt", "/")))


def version_of(path: str) -> int | None:
    """None for what all versions share."""
    top, slash, _ = path.partition("/")
    return int(top) if slash and is_version(top) else None


def is_essential(path: str) -> bool:
    """Whether it is a file or folder that a running model would not write itself."""
    name = path.rpartition("/")[2]
    is_version_folder = path.endswith("/") and is_version(path[:-1])
    return is_version_folder or is_config(path) or name.startswith("model.") or name.endswith(".py")


def touches_version(old: Fingerprint, new: Fingerprint, version: int) -> bool:
    """Whether a file changed that the version may read, other than a config."""
    return any(
        version_of(path) in (None, version) and not is_config(path)
        for path in changed_paths(old, new)
    )


def corrections(loading: Fingerprint, now: Fingerprint) -> set[str]:
    """The changes that outdate a load under way. Other new files may be its own downloads."""
    return {path for path in changed_paths(loading, now) if path in loading or is_essential(path)}
