"""What all the connections of one port share."""

import argparse
import asyncio
import os
from dataclasses import dataclass

from tritoncore_frontends.common.offload import Offload
from tritoncore_frontends.http2.allowance import Allowance
from tritoncore_frontends.http2.calls import Router
from tritoncore_frontends.http2.messages import SMALL_BYTES, Budget, Memory, plain_memory
from tritoncore_frontends.http2.parser import BUFFER_BYTES

ZLIB_LEVELS = {"none": 0, "low": 1, "medium": 6, "high": 9}


@dataclass
class Port:
    route: Router
    options: argparse.Namespace
    budget: Budget
    write_timeout: float
    """How long a client may read nothing of what is waiting for it; 0 for ever."""
    read_timeout: float = 60.0
    """How long it may stall in its handshake, its preface, its headers or a message."""
    memory: Memory = plain_memory
    free_header_bytes: int = 4 << 20
    is_leaving: bool = False

    def __post_init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.header_budget = Allowance(self.budget, self.free_header_bytes)
        self.max_size: int = self.options.grpc_max_message_size
        self.max_small_size = min(self.max_size, SMALL_BYTES)
        self.compression_level = ZLIB_LEVELS[self.options.grpc_infer_response_compression_level]
        self.zlib_threads = Offload(os.cpu_count() or 1)
        self.read_buffer = memoryview(bytearray(BUFFER_BYTES))
        self.waste_buffer = memoryview(bytearray(SMALL_BYTES))
