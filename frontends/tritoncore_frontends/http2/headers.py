"""A call's headers: decoding them, and the rules that HTTP/2 and gRPC have for them."""

import base64
import re
from typing import TypeAlias

from jh2._hazmat import Decoder, OversizedHeaderListError

from tritoncore_frontends.common.compression import FRAMINGS
from tritoncore_frontends.http2.calls import Metadata, Status, join_repeated
from tritoncore_frontends.http2.frames import MAX_HEADER_LIST_BYTES, Reason, Violation

Fields: TypeAlias = list[tuple[bytes, bytes, bool]]

_FIELD_OVERHEAD = 32
# Well above the limit on a header list, so that a call just over that fails alone.
_MAX_DECODED_BYTES = 128 << 10
# All the names, with a space after each: first the pseudo-headers, and then the others.
_NAMES = re.compile(rb"(?::(?:method|scheme|path|authority) )+[a-z0-9!#$%&'*+.^_`|~ -]*")
_FORBIDDEN = frozenset(
    [b"", b"connection", b"keep-alive", b"proxy-connection", b"transfer-encoding", b"upgrade"]
)
_CONTENT_TYPE = re.compile(rb"application/grpc($|[+;])")
_UNIT_SECS = {b"H": 3600.0, b"M": 60.0, b"S": 1.0, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_NUL, _CR, _LF, _SPACE = b"\0\r\n "


class Refusal(Exception):
    """Headers that gRPC forbids."""

    def __init__(self, status: Status, details: str, http_status: int = 200) -> None:
        self.answer = status, details, http_status


class Malformed(Exception):
    """Headers that HTTP/2 itself forbids."""


class FieldDecoder:
    """One connection's HPACK decoder. It must see every header block, in order."""

    def __init__(self) -> None:
        self._decoder = Decoder(_MAX_DECODED_BYTES)

    def decode(self, block: bytes) -> Fields:
        try:
            return self._decoder.decode(block, True)  # type: ignore[no-any-return]
        except OversizedHeaderListError:
            raise Violation("the headers are far too large", Reason.ENHANCE_YOUR_CALM) from None
        except BaseException:  # A block that ends in mid-field is a panic, which is no Exception.
            raise Violation("a header block is not valid HPACK", Reason.COMPRESSION_ERROR) from None


def check_headers(fields: Fields) -> Metadata:
    """Raises `Malformed` or `Refusal`. Each rule is applied to all the fields at once."""
    headers = {name: value for name, value, _ in fields}
    if len(headers) < len(fields):
        if any(name.startswith(b":") for name, *_ in fields[sum(b":" in n for n in headers) :]):
            raise Malformed
        headers = join_repeated(field[:2] for field in fields)
    names, values = b" ".join(headers) + b" ", b"".join(headers.values())
    size = len(names) + len(values) + _FIELD_OVERHEAD * len(fields) - len(headers)
    if size > MAX_HEADER_LIST_BYTES:
        details = f"the call's metadata takes {size} bytes; the limit is {MAX_HEADER_LIST_BYTES}"
        raise Refusal(Status.RESOURCE_EXHAUSTED, details)
    get = headers.get
    if (
        not (_NAMES.fullmatch(names) and get(b":path") and get(b":scheme") and get(b":method"))
        or names.count(_SPACE) != len(headers)
        or not _FORBIDDEN.isdisjoint(headers)
        or (_NUL in values or _CR in values or _LF in values)
        or get(b"te", b"trailers") != b"trailers"
    ):
        raise Malformed
    if not _CONTENT_TYPE.match(get(b"content-type", b"")):
        raise Refusal(Status.INTERNAL, "the content-type must be application/grpc", 415)
    if headers[b":method"] != b"POST":
        raise Refusal(Status.INTERNAL, "a gRPC call's method must be POST", 405)
    if (encoding := get(b"grpc-encoding", b"identity")) != b"identity" and encoding not in FRAMINGS:
        details = f"the grpc-encoding {encoding.decode('latin-1')!r:.80} is not gzip or deflate"
        raise Refusal(Status.UNIMPLEMENTED, details)
    if names.find(b"-bin ") >= 0:
        headers |= {n: _from_base64(value) for n, value in headers.items() if n.endswith(b"-bin")}
    return headers


def timeout_secs(text: bytes) -> float:
    digits, unit = text[:-1], _UNIT_SECS.get(text[-1:])
    if not (unit and digits.isdigit() and len(digits) <= 10):
        raise Refusal(Status.INTERNAL, "the header grpc-timeout is malformed")
    return int(digits) * unit


def content_length(text: bytes) -> int:
    if not text.isdigit() or len(text) > 18:
        raise Malformed
    return int(text)


def accepted_encoding(headers: Metadata) -> bytes:
    """One that the client can read; empty if there is none."""
    accepted = headers.get(b"grpc-accept-encoding", b"").replace(b" ", b"").split(b",")
    return next((name for name in FRAMINGS if name in accepted), b"")


def _from_base64(value: bytes) -> bytes:
    # Padding is optional, and repeated headers have been joined.
    parts = [part.strip().rstrip(b"=") for part in value.split(b",")]
    try:
        return b", ".join(base64.b64decode(p + b"=" * (-len(p) % 4), validate=True) for p in parts)
    except ValueError:
        raise Refusal(Status.INTERNAL, "a header whose name ends in -bin is not base64") from None
