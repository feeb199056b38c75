"""The one gate that every request passes: its route, its key and its origin."""

import ipaddress
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urlsplit

import httptools
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, compile_path

from tritoncore.errors import Code, ServingError, as_serving_error, invalid
from tritoncore_frontends.common.access import Access
from tritoncore_frontends.http.exchange import Exchange, HttpError, error_body, status_of

_CACHED_TARGETS = 4096
_CACHED_URL_SIZE = 512


@dataclass(frozen=True, slots=True)
class Endpoint:
    """An inference `handler` is called with the `Exchange`. Any other is a Starlette endpoint."""

    api: str
    methods: str
    path: str
    handler: Callable[..., Any]


@dataclass(frozen=True, slots=True)
class Target:
    """What one URL leads to."""

    path: str
    api: str
    methods: frozenset[bytes]
    handler: Callable[[Exchange], None]
    restricted: bool
    is_inference: bool
    model_name: str
    model_version: str


class Router:
    def __init__(
        self,
        endpoints: Sequence[Endpoint],
        access: Access,
        allowed_origins: Collection[str] = (),
        count_refusal: Callable[[str, str], None] | None = None,
    ) -> None:
        self._patterns = [(compile_path(endpoint.path)[0], endpoint) for endpoint in endpoints]
        self._access = access
        self._allowed_origins = {origin.lower().rstrip("/") for origin in allowed_origins}
        self._count_refusal = count_refusal
        self._targets: dict[bytes, Target] = {}
        self.app = Starlette(
            routes=[
                Route(endpoint.path, endpoint.handler, methods=endpoint.methods.split())
                for endpoint in endpoints
                if endpoint.api != "inference"
            ],
            exception_handlers={ServingError: _error_response, Exception: _error_response},
        )

    def admit(self, exchange: Exchange, url: bytes) -> None:
        """Sets the exchange's target, or raises. It is called before the body is read."""
        target = self._targets.get(url) or self._resolve(url)
        if exchange.method not in target.methods:
            allowed = b", ".join(sorted(target.methods))
            raise HttpError(
                f"Method Not Allowed: use {allowed.decode()}", 405, b"Allow: %b\r\n" % allowed
            )
        if target.restricted:
            headers = exchange.headers.items()
            self._access.check(target.api, {n.decode("latin-1"): v.strip() for n, v in headers})
        if not target.is_inference and exchange.method == b"POST":
            self._check_origin(exchange.headers)
        exchange.target = target

    def refuse(self, exchange: Exchange, error: ServingError) -> None:
        """Answers a request that could not be read. An inference that was admitted is counted."""
        target: Target | None = getattr(exchange, "target", None)
        if target is not None and target.is_inference and self._count_refusal is not None:
            self._count_refusal(target.model_name, target.model_version)
        exchange.refuse(error)

    def _resolve(self, url: bytes) -> Target:
        try:
            path = unquote(httptools.parse_url(url).path or b"/")
        except httptools.HttpParserInvalidURLError:
            raise invalid(f"the request's path is not valid: {url!r:.200}") from None
        for pattern, endpoint in self._patterns:
            # Starlette matches in just this way, so it cannot pick a route of another API.
            if match := pattern.match(path):
                target = self._target(path, endpoint, match.groupdict())
                break
        else:
            raise ServingError(f"Not Found: {path!r:.200}", Code.NOT_FOUND)
        if len(url) <= _CACHED_URL_SIZE:
            if len(self._targets) >= _CACHED_TARGETS:
                self._targets.clear()
            self._targets[url] = target
        return target

    def _target(self, path: str, endpoint: Endpoint, names: dict[str, str]) -> Target:
        methods = set(endpoint.methods.encode().split())
        is_inference = endpoint.api == "inference"
        return Target(
            path=path,
            api=endpoint.api,
            methods=frozenset(methods | {b"HEAD"} if b"GET" in methods else methods),
            handler=endpoint.handler if is_inference else _run_app,
            restricted=self._access.restricts(endpoint.api),
            is_inference=is_inference,
            model_name=names.get("model", ""),
            model_version=names.get("version", ""),
        )

    def _check_origin(self, headers: dict[bytes, bytes]) -> None:
        """Any web page can make a browser POST to any address, and the browser then says so."""
        origin = headers.get(b"origin", b"").decode("latin-1").strip().lower()
        if origin:
            host = headers.get(b"host", b"").decode("latin-1").strip().lower()
            if origin in self._allowed_origins or _is_own_origin(origin, host):
                return
        elif headers.get(b"sec-fetch-site", b"none").strip() in (b"none", b"same-origin"):
            return
        raise ServingError(
            f"a web page of the origin {origin or 'null'!r:.200} may not control this server; "
            "if it is yours, pass --http-allowed-origin",
            Code.PERMISSION_DENIED,
        )


def _is_own_origin(origin: str, host: str) -> bool:
    """A DNS name proves nothing: whoever owns it can point it at this server (DNS rebinding)."""
    try:
        parts = urlsplit(origin)
        if parts.hostname != "localhost":
            ipaddress.ip_address(parts.hostname or "")
    except ValueError:
        return False
    return parts.netloc == host


def _run_app(exchange: Exchange) -> None:
    exchange.connection.site.run_app(exchange)


async def _error_response(_: Request, error: Exception) -> Response:
    known = as_serving_error(error)
    return Response(error_body(known), status_of(known), media_type="application/json")
