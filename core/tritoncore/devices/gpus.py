"""The GPUs that this process can use.

An id in a config is a CUDA ordinal. nvidia-smi numbers cards in its own order and ignores
CUDA_VISIBLE_DEVICES, so the two lists are joined by UUID, and both numbers are shown.
"""

import os
from dataclasses import dataclass
from functools import cache
from uuid import UUID

from tritoncore.devices import nvml
from tritoncore.devices.driver import CudaError, bindings, call

_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "NVIDIA_VISIBLE_DEVICES")


@dataclass(frozen=True, slots=True)
class Gpu:
    ordinal: int
    uuid: str
    name: str
    compute_capability: str
    """As `cc_model_filenames` spells it: "8.6"."""
    nvml_index: int | None

    def describe(self) -> str:
        index = "unknown" if self.nvml_index is None else self.nvml_index
        return (
            f"GPU {self.ordinal}: {self.name}, {self.uuid}, "
            f"compute capability {self.compute_capability}, NVML index {index}"
        )


@dataclass(frozen=True, slots=True)
class Inventory:
    gpus: tuple[Gpu, ...]
    """In the order of their ordinals."""
    hidden: tuple[nvml.Card, ...] = ()
    """Cards that NVML lists and CUDA does not."""
    problem: str = ""
    """Why CUDA lists none."""

    def describe(self, separator: str = "\n") -> str:
        lines = [gpu.describe() for gpu in self.gpus] or [f"No GPU: {self.problem}"]
        cause = " by CUDA_VISIBLE_DEVICES" if "CUDA_VISIBLE_DEVICES" in os.environ else ""
        lines += [
            f"Hidden from CUDA{cause}: {card.name}, {card.uuid}, NVML index {card.nvml_index}"
            for card in self.hidden
        ]
        lines += [f"{name}={os.environ[name]!r}" for name in _VARIABLES if name in os.environ]
        return separator.join(lines)


@cache
def inventory() -> Inventory:
    """With a driver, the first call can take seconds. It creates no CUDA context."""
    try:
        gpus = tuple(_query(ordinal) for ordinal in range(call("cuDeviceGetCount")))
        problem = "" if gpus else "CUDA lists no device"
    except CudaError as error:
        gpus, problem = (), error.message
    seen = {gpu.nvml_index for gpu in gpus} | {gpu.uuid for gpu in gpus}
    hidden = tuple(card for card in nvml.cards() if seen.isdisjoint((card.nvml_index, card.uuid)))
    return Inventory(gpus, hidden, problem)


def _query(ordinal: int) -> Gpu:
    device = call("cuDeviceGet", ordinal)
    uuid = nvml.full_uuid(str(UUID(bytes=bytes(call("cuDeviceGetUuid", device).bytes))))
    name = call("cuDeviceGetName", 256, device).split(b"\0")[0].decode(errors="replace")
    attribute = bindings().CUdevice_attribute
    major, minor = (
        call("cuDeviceGetAttribute", part, device)
        for part in (
            attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        )
    )
    return Gpu(ordinal, uuid, name, f"{major}.{minor}", nvml.card_index(uuid))
