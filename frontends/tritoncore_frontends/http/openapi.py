"""An OpenAPI 3.1 document, made from the endpoints and the types that they read and write."""

import json
import logging
import re
from collections.abc import Sequence
from http import HTTPMethod
from typing import Any

import msgspec
from starlette.routing import compile_path

from tritoncore_frontends.http.exchange import Endpoint

logger = logging.getLogger("tritoncore.http")

_SCHEMAS = "#/components/schemas/"
_METHODS = set(HTTPMethod) - {HTTPMethod.CONNECT}
_PARAMETER_TYPES = {"IntegerConvertor": "integer", "FloatConvertor": "number"}


class Error(msgspec.Struct):
    error: str


def document(endpoints: Sequence[Endpoint], version: str, needs_key: bool) -> dict[str, Any]:
    listed = [each for each in endpoints if each.about is not None]
    kinds: list[Any] = [Error]
    for endpoint in listed:
        assert endpoint.about is not None
        given = *endpoint.about.bodies.values(), *endpoint.about.answers.values()
        kinds += [kind for kind in given if kind not in kinds and _has_schema(kind, endpoint)]
    found, components = msgspec.json.schema_components(kinds, ref_template=_SCHEMAS + "{name}")
    schemas = dict(zip(kinds, found, strict=True))

    for endpoint in listed:
        assert endpoint.about is not None
        if form := schemas.get(endpoint.about.bodies.get("multipart/form-data")):
            _mark_files(components.get(form.get("$ref", "").removeprefix(_SCHEMAS), {}))

    paths: dict[str, dict[str, Any]] = {}
    for number, endpoint in enumerate(listed):
        assert endpoint.about is not None
        if own := endpoint.about.own_document:
            _adopt(own(), f"app{number}.", endpoint, paths, components)
            continue
        template = compile_path(endpoint.path)[1]
        for method in sorted(_METHODS.intersection(endpoint.methods)):
            operation = _operation(endpoint, method, schemas)
            if needs_key and endpoint.is_public:
                operation["security"] = []
            paths.setdefault(template, {}).setdefault(method.lower(), operation)
    result: dict[str, Any] = {
        "openapi": "3.1.0",
        "info": {"title": "tritoncore", "version": version},
        "servers": [{"url": "."}],
        "paths": paths,
        "components": {"schemas": components},
    }
    if needs_key:
        result["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        result["security"] = [{"key": []}]
    return result


def _has_schema(kind: Any, endpoint: Endpoint) -> bool:
    try:
        msgspec.json.schema(kind)
    except TypeError as error:
        logger.warning("/openapi.json leaves out a type of %s: %s", endpoint.path, error)
        return False
    return True


def _mark_files(form: dict[str, Any]) -> None:
    """In JSON, bytes would be base64. In a form they are a file."""
    for field in form.get("properties", {}).values():
        if field.pop("contentEncoding", None):
            field |= {"format": "binary", "contentMediaType": "application/octet-stream"}


def _operation(endpoint: Endpoint, method: str, schemas: dict[Any, Any]) -> dict[str, Any]:
    about = endpoint.about
    assert about is not None

    def content(kinds: dict[str, Any]) -> dict[str, Any]:
        # Bytes that are not inside JSON have no schema.
        return {
            media: {} if kind is bytes else {"schema": schemas.get(kind, {})}
            for media, kind in kinds.items()
        }

    _, template, convertors = compile_path(endpoint.path)
    errors = {"application/json": Any if endpoint.describe_error else Error}
    operation: dict[str, Any] = {
        "operationId": "_".join(
            [method.lower(), *re.findall(r"\w+", template.replace("{", "by_"))]
        ),
        "tags": [endpoint.api],
        "summary": about.summary,
        "parameters": [
            {"name": name, "in": "path", "required": True}
            | {"schema": {"type": _PARAMETER_TYPES.get(type(convertor).__name__, "string")}}
            for name, convertor in convertors.items()
        ],
        "responses": {
            "200": {"description": "Success", "content": content(about.answers)},
            "default": {"description": "A refusal or a failure", "content": content(errors)},
        },
    }
    if about.bodies and method not in ("GET", "HEAD"):
        operation["requestBody"] = {"content": content(about.bodies)}
    return operation


def _adopt(
    own: Any, prefix: str, endpoint: Endpoint, paths: dict[str, Any], components: dict[str, Any]
) -> None:
    """Takes from an app's own document what its endpoint leads to. `prefix` keeps names apart."""
    own = json.loads(json.dumps(own).replace(_SCHEMAS, _SCHEMAS + prefix))
    pattern, template, _ = compile_path(endpoint.path)
    for path, operations in own.get("paths", {}).items():
        if path == template or pattern.match(path):
            for method, operation in operations.items():
                if method.upper() in endpoint.methods:
                    operation.pop("security", None)
                    paths.setdefault(path, {}).setdefault(method, operation)
    components |= {prefix + k: v for k, v in own.get("components", {}).get("schemas", {}).items()}
