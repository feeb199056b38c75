"""The one gate that every request passes: its route, its key and its origin."""

import ipaddress
from collections.abc import Collection, Sequence
from urllib.parse import unquote, urlsplit

import httptools
from starlette.routing import compile_path

from tritoncore.errors import Code, ServingError, invalid
from tritoncore_frontends.common.access import Access
from tritoncore_frontends.http.exchange import SAFE_METHODS, Endpoint, Exchange, HttpError, Target

_CACHED_PATHS = 4096
_CACHED_PATH_SIZE = 512


class Router:
    """Of the endpoints that match a request's path and method, the first gets it."""

    def __init__(
        self, endpoints: Sequence[Endpoint], access: Access, allowed_origins: Collection[str] = ()
    ) -> None:
        self._patterns = [(compile_path(endpoint.path), endpoint) for endpoint in endpoints]
        self._access = access
        self._allowed_origins = {origin.lower().rstrip("/") for origin in allowed_origins}
        self._targets: dict[bytes, dict[bytes, Target]] = {}

    def admit(self, exchange: Exchange) -> None:
        """Sets the exchange's target, or raises. It is called before the body is read."""
        path = exchange.url.partition(b"?")[0]
        targets = self._targets.get(path) or self._resolve(path)
        target = targets.get(exchange.method)
        if target is None:
            allowed = b", ".join(sorted(targets))
            raise HttpError(
                f"Method Not Allowed: use {allowed.decode()}", 405, b"Allow: %b\r\n" % allowed
            )
        exchange.target = target
        if target.is_guarded:
            api, headers = target.endpoint.api, exchange.headers
            self._access.check(api, {n.decode("latin-1"): v.strip() for n, v in headers.items()})
            if api != "inference" and exchange.method not in SAFE_METHODS:
                self._check_origin(headers)

    def _resolve(self, raw_path: bytes) -> dict[bytes, Target]:
        try:
            path = unquote(httptools.parse_url(raw_path).path or b"/")
        except httptools.HttpParserInvalidURLError:
            raise invalid(f"the request's path is not valid: {raw_path!r:.200}") from None
        targets: dict[bytes, Target] = {}
        for (pattern, _, convertors), endpoint in self._patterns:
            if match := pattern.match(path):
                params = {key: convertors[key].convert(match[key]) for key in convertors}
                is_guarded = endpoint.api != "inference" or self._access.restricts(endpoint.api)
                for method in endpoint.methods:
                    targets.setdefault(method.encode(), Target(endpoint, path, params, is_guarded))
        if not targets:
            raise ServingError(f"Not Found: {path!r:.200}", Code.NOT_FOUND)
        if b"GET" in targets:
            targets.setdefault(b"HEAD", targets[b"GET"])
        if len(raw_path) <= _CACHED_PATH_SIZE:
            if len(self._targets) >= _CACHED_PATHS:
                self._targets.clear()
            self._targets[raw_path] = targets
        return targets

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
