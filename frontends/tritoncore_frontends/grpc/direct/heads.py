"""What a call's headers ask for: a method, metadata, an encoding and a deadline.

A client's calls mostly repeat their headers, so each connection remembers the outcome twice over:
under the block's bytes until HPACK's table changes, and under its fields less the deadline.
"""

import base64
import re
from dataclasses import dataclass
from typing import TypeAlias

from tritoncore_frontends.grpc.calls import Metadata, Method, Router, Status, reportable, status_of
from tritoncore_frontends.grpc.direct.compression import WINDOW_BITS
from tritoncore_frontends.grpc.direct.fields import FIELD_OVERHEAD, Field, FieldDecoder
from tritoncore_frontends.grpc.direct.frames import MAX_HEADER_LIST_BYTES

_MAX_REMEMBERED = 32
_NAME = re.compile(rb":?[a-z0-9!#$%&'*+.^_`|~-]+")
_BREAK = re.compile(rb"[\0\r\n]")
_CONTENT_TYPE = re.compile(rb"application/grpc($|[+;])")
_REQUIRED = frozenset({b":method", b":scheme", b":path"})
_PSEUDO = _REQUIRED | {b":authority"}
_OF_HTTP_1 = frozenset(b"connection keep-alive proxy-connection transfer-encoding upgrade".split())
_OF_TRANSPORT = frozenset(
    b"te content-type content-length grpc-encoding grpc-accept-encoding grpc-timeout".split()
)
_UNIT_SECS = {b"H": 3600.0, b"M": 60.0, b"S": 1.0, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}


@dataclass(frozen=True, slots=True)
class Head:
    method: Method
    metadata: Metadata
    encoding: bytes
    """That of the client's compressed messages; empty if it named none."""
    accepted_encoding: bytes
    """One that the client can read; empty if there is none."""


@dataclass(frozen=True, slots=True)
class Refusal:
    status: Status
    details: str
    http_status: int = 200


class Malformed:
    """Headers that HTTP/2 itself forbids."""


Verdict: TypeAlias = Head | Refusal | Malformed


class HeadReader:
    def __init__(self, route: Router) -> None:
        self.known: dict[bytes, tuple[Verdict, float | None]] = {}
        """What `read` would return for these blocks, which may therefore skip it."""
        self._route = route
        self._decoder = FieldDecoder()
        self._heads: dict[tuple[Field, ...], Verdict] = {}

    def read(self, block: bytes) -> tuple[Verdict, float | None]:
        """The verdict, and the seconds that the call may take."""
        fields = self._decoder.decode(block)
        if self._decoder.changed or len(self.known) >= _MAX_REMEMBERED:
            self.known.clear()
        timeout = None
        for field in fields:
            if field[0] == b"grpc-timeout":
                fields.remove(field)
                digits, unit = field[1][:-1], _UNIT_SECS.get(field[1][-1:])
                if not (unit and digits.isdigit() and len(digits) <= 10):
                    return Refusal(Status.INTERNAL, "the header grpc-timeout is malformed"), None
                timeout = int(digits) * unit
                break
        key = tuple(fields)
        if (verdict := self._heads.get(key)) is None:
            verdict = self._judge(fields)
            if type(verdict) is not Head:
                return verdict, None
            if len(self._heads) >= _MAX_REMEMBERED:
                self._heads.clear()
            self._heads[key] = verdict
        if not self._decoder.changed and len(block) <= MAX_HEADER_LIST_BYTES:
            self.known[block] = verdict, timeout
        return verdict, timeout

    def _judge(self, fields: list[Field]) -> Verdict:
        size = sum(len(name) + len(value) + FIELD_OVERHEAD for name, value in fields)
        if size > MAX_HEADER_LIST_BYTES:
            details = (
                f"the call's metadata takes {size} bytes; the limit is {MAX_HEADER_LIST_BYTES}"
            )
            return Refusal(Status.RESOURCE_EXHAUSTED, details)
        if not _is_well_formed(fields):
            return Malformed()
        headers = dict(fields)
        if not _CONTENT_TYPE.match(headers.get(b"content-type", b"")):
            return Refusal(Status.INTERNAL, "the content-type must be application/grpc", 415)
        if headers[b":method"] != b"POST":
            return Refusal(Status.INTERNAL, "a gRPC call's method must be POST", 405)
        encoding = headers.get(b"grpc-encoding", b"identity")
        if encoding != b"identity" and encoding not in WINDOW_BITS:
            details = f"the grpc-encoding {encoding.decode('latin-1')!r:.80} is not gzip or deflate"
            return Refusal(Status.UNIMPLEMENTED, details)
        try:
            metadata = _metadata(fields)
        except ValueError:
            return Refusal(Status.INTERNAL, "a header whose name ends in -bin is not base64")
        try:
            method = self._route(headers[b":path"], metadata)
        except Exception as error:
            return Refusal(*status_of(reportable(error)))
        accepted = headers.get(b"grpc-accept-encoding", b"").replace(b" ", b"").split(b",")
        return Head(
            method,
            metadata,
            encoding if encoding in WINDOW_BITS else b"",
            next((name for name in WINDOW_BITS if name in accepted), b""),
        )


def _is_well_formed(fields: list[Field]) -> bool:
    pseudo: set[bytes] = set()
    for index, (name, value) in enumerate(fields):
        if not _NAME.fullmatch(name) or _BREAK.search(value) or name in _OF_HTTP_1:
            return False
        if name.startswith(b":"):
            if name not in _PSEUDO or name in pseudo or index > len(pseudo):
                return False
            if value or name not in _REQUIRED:
                pseudo.add(name)
        elif name == b"te" and value != b"trailers":
            return False
    return pseudo >= _REQUIRED


def _metadata(fields: list[Field]) -> Metadata:
    metadata: list[tuple[str, str | bytes]] = []
    for name, value in fields:
        if name.endswith(b"-bin"):
            # Padding is optional, and a proxy may join repeated headers with commas.
            for part in value.split(b","):
                bare = part.strip().rstrip(b"=")
                decoded = base64.b64decode(bare + b"=" * (-len(bare) % 4), validate=True)
                metadata.append((name.decode(), decoded))
        elif name not in _PSEUDO and name not in _OF_TRANSPORT:
            metadata.append((name.decode(), value.decode(errors="replace")))
    return tuple(metadata)
