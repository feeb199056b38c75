"""NVML, which is never essential: without it only some metrics and hints are lost."""

import ctypes
import logging
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Card:
    """A card as nvidia-smi lists it, whatever CUDA is allowed to see."""

    nvml_index: int
    uuid: str
    name: str


@cache
def library() -> Any:
    """`pynvml`, initialised; None if that cannot be done."""
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        logger.warning("NVML does not start (%s), so there are no GPU metrics", error)
        return None
    return pynvml


def cards() -> list[Card]:
    found: list[Card] = []
    if nvml := library():
        with suppress(nvml.NVMLError):
            for index in range(nvml.nvmlDeviceGetCount()):
                with suppress(nvml.NVMLError):
                    card = nvml.nvmlDeviceGetHandleByIndex(index)
                    uuid, name = nvml.nvmlDeviceGetUUID(card), nvml.nvmlDeviceGetName(card)
                    found.append(Card(index, uuid, name))
    return found


def handle(uuid: str) -> Any:
    """The handle of a card or a MIG slice, or None."""
    if nvml := library():
        with suppress(nvml.NVMLError):
            return nvml.nvmlDeviceGetHandleByUUID(uuid)
    return None


def full_uuid(digits: str) -> str:
    """As `nvidia-smi -L` and CUDA_VISIBLE_DEVICES spell it. CUDA does not say which is a slice."""
    return f"GPU-{digits}" if handle(f"MIG-{digits}") is None else f"MIG-{digits}"


def card_of(device: Any) -> Any:
    """The card that holds a MIG slice. Any other device is its own card."""
    nvml = library()
    with suppress(nvml.NVMLError):
        if nvml.nvmlDeviceIsMigDeviceHandle(device):
            return nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(device)
    return device


def card_index(uuid: str) -> int | None:
    if (device := handle(uuid)) is not None:
        with suppress(library().NVMLError):
            return int(library().nvmlDeviceGetIndex(card_of(device)))
    return None


def memory(device: Any) -> Any:
    """The first version of this structure counts the driver's own reserve as used."""
    return library().nvmlDeviceGetMemoryInfo(device, version=library().nvmlMemory_v2)
