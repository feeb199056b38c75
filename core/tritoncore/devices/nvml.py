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
    """The handle for a UUID from CUDA, or None. NVML gives a MIG slice another prefix."""
    if nvml := library():
        for spelling in (uuid, uuid.replace("GPU-", "MIG-", 1)):
            with suppress(nvml.NVMLError):
                return nvml.nvmlDeviceGetHandleByUUID(spelling)
    return None


def card_index(uuid: str) -> int | None:
    """The index of the card that is, or in the case of a MIG slice holds, this CUDA device."""
    if (device := handle(uuid)) is None:
        return None
    nvml = library()
    with suppress(nvml.NVMLError):
        if nvml.nvmlDeviceIsMigDeviceHandle(device):
            device = nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(device)
    with suppress(nvml.NVMLError):
        return int(nvml.nvmlDeviceGetIndex(device))
    return None
