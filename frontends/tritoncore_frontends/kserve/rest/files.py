"""A file as the body of an infer request: by itself, or in a form."""

import re
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from tritoncore.api import InferRequest, ModelView
from tritoncore.config.samples import file_input
from tritoncore.errors import invalid
from tritoncore_frontends.common.compression import Buffer
from tritoncore_frontends.common.parameters import MAX_PARAMETERS, apply_parameters
from tritoncore_frontends.kserve.rest.decoding import Decoded
from tritoncore_frontends.kserve.rest.encoding import Forms

_FORM = b"multipart/form-data"
# What curl and other clients say when they were told nothing.
_UNNAMED = (b"", b"application/x-www-form-urlencoded")
# In UTF-8, UTF-16 or UTF-32.
_OPENS_AN_OBJECT = re.compile(rb"\0{0,3}(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*\{")


class FileForm(TypedDict):
    file: bytes


def is_file(content_type: bytes, body: Buffer) -> bool:
    """Clients send JSON under every type, so whatever begins like a request is one."""
    kind = _kind(content_type)
    return not kind.endswith((b"/json", b"+json")) and not _OPENS_AN_OBJECT.match(body)


def input_for_file(model: ModelView, content_type: bytes) -> tuple[str, int] | None:
    """Its name and rank. None leaves the body to be refused as JSON."""
    spec, kind = file_input(model.config, model.metadata()), _kind(content_type)
    if spec is None and kind in (*_UNNAMED, b"text/plain"):
        return None
    if spec is None:
        raise invalid(
            f"the request is not valid JSON, and model '{model.name}' takes no file: that needs "
            "a model whose only required input is one BYTES element"
        )
    if kind in _UNNAMED:
        raise invalid(
            "the request is not valid JSON; to send a file, give its Content-Type, or send a "
            "form, as `curl -F file=@PATH` does"
        )
    return spec["name"], len(spec["shape"])


def decode_file(body: Buffer, content_type: bytes, name: str, rank: int) -> Decoded:
    """A form's other fields are the request's parameters."""
    request = InferRequest("", {})
    if _kind(content_type) == _FORM:
        parts = _read_form(body, parse_options_header(content_type)[1].get(b"boundary", b""))
        files = [part for part in parts if part.is_file]
        files = files or [part for part in parts if part.name == name]
        if len(files) != 1:
            raise invalid(f"the form must hold one file, and it holds {len(files)}")
        body, fields = memoryview(files[0].content), [p for p in parts if p is not files[0]]
        apply_parameters(request, {p.name: p.content.decode(errors="replace") for p in fields})
    request.inputs[name] = np.array([bytes(body)], object).reshape([1] * rank)
    return request, Forms(), [], 0


def _kind(content_type: bytes) -> bytes:
    return content_type.partition(b";")[0].strip().lower()


@dataclass
class _Part:
    content: bytearray
    name: str = ""
    is_file: bool = False


def _read_form(body: Buffer, boundary: bytes) -> list[_Part]:
    parts: list[_Part] = []
    header, value, ended = bytearray(), bytearray(), []

    def begin_part() -> None:
        if len(parts) > MAX_PARAMETERS:
            raise invalid(f"the form has more than {MAX_PARAMETERS} fields")
        parts.append(_Part(bytearray()))

    def end_header() -> None:
        if header.lower() == b"content-disposition":
            options = parse_options_header(bytes(value))[1]
            parts[-1].name = options.get(b"name", b"").decode(errors="replace")
            parts[-1].is_file = b"filename" in options
        header.clear()
        value.clear()

    if not boundary:
        raise invalid("the form's Content-Type names no boundary; let the client set that header")
    try:
        parser = MultipartParser(
            boundary,
            {
                "on_part_begin": begin_part,
                "on_header_field": lambda data, start, end: header.extend(data[start:end]),
                "on_header_value": lambda data, start, end: value.extend(data[start:end]),
                "on_header_end": end_header,
                "on_part_data": lambda data, start, end: parts[-1].content.extend(data[start:end]),
                "on_end": lambda: ended.append(True),
            },
        )
        parser.write(bytes(body))
    except FormParserError as error:
        raise invalid(f"the form is not valid: {error!s:.200}") from None
    if not ended:
        raise invalid("the form is not valid: it lacks its last boundary")
    return parts
