"""What the container allows this process. `root` is where /proc and /sys are found."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def memory_limit(root: Path = Path("/")) -> int:
    """In bytes: the tightest cgroup limit, or else the machine's memory."""
    texts = [
        read_or_empty(folder / name).strip()
        for folder in cgroup_folders("memory", root)
        for name in ("memory.max", "memory.limit_in_bytes")
    ]
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([machine, *(int(text) for text in texts if text.isdecimal())])


def cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroup and its visible ancestors, since each of their limits binds."""
    groups: dict[str, PurePosixPath] = {}
    for line in read_or_empty(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers:
            groups["cgroup2"] = PurePosixPath(path)
        elif controller in controllers.split(","):
            groups["cgroup"] = PurePosixPath(path)

    for line in read_or_empty(root / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = (part.split() for part in line.partition(" - "))
        if len(mount) < 5 or not filesystem or filesystem[0] not in groups:
            continue
        if filesystem[0] == "cgroup" and controller not in filesystem[-1].split(","):
            continue
        folder = root / mount[4].lstrip("/")
        yield folder
        # A container mounts only its own part of the tree, which mount[3] names.
        group = groups[filesystem[0]]
        if group.is_relative_to(mount[3]) and ".." not in group.parts:
            for part in group.relative_to(mount[3]).parts:
                folder /= part
                yield folder


def read_or_empty(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
