"""The one gate that every request passes: its route, its key and its origin."""

from collections.abc import Collection, Sequence
from urllib.parse import unquote

import httptools
from starlette.routing import compile_path

from tritoncore.errors import Code, ServingError, invalid
from tritoncore_frontends.common.access import Access
from tritoncore_frontends.http.exchange import SAFE_METHODS, Endpoint, Exchange, HttpError, Target
from tritoncore_frontends.http.origins import Origins, answer_preflight

_CACHED_PATHS = 4096
_CACHED_PATH_SIZE = 512
_PREFLIGHT = Target(Endpoint("", ["OPTIONS"], "", answer_preflight), "", {}, is_guarded=False)


class Router:
    """Of the endpoints that match a request's path and method, the first gets it."""

    def __init__(
        self, endpoints: Sequence[Endpoint], access: Access, allowed_origins: Collection[str] = ()
    ) -> None:
        self._patterns = [(compile_path(endpoint.path), endpoint) for endpoint in endpoints]
        self._access = access
        self._origins = Origins(allowed_origins)
        self._shares = bool(allowed_origins)
        self._targets: dict[bytes, dict[bytes, Target]] = {}

    def admit(self, exchange: Exchange) -> None:
        """Sets the exchange's target, or raises. It is called before the body is read."""
        if self._shares and self._origins.share(exchange):
            exchange.target = _PREFLIGHT
            return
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
            if (keys := self._access.keys) and not target.endpoint.is_public:
                keys.check(headers.get(b"authorization", b""), "http")
            self._access.check(api, {n.decode("latin-1"): v.strip() for n, v in headers.items()})
            if api != "inference" and exchange.method not in SAFE_METHODS:
                self._origins.check_control(exchange)

    def _resolve(self, raw_path: bytes) -> dict[bytes, Target]:
        try:
            path = unquote(httptools.parse_url(raw_path).path or b"/")
        except httptools.HttpParserInvalidURLError:
            raise invalid(f"the request's path is not valid: {raw_path!r:.200}") from None
        targets: dict[bytes, Target] = {}
        for (pattern, _, convertors), endpoint in self._patterns:
            if match := pattern.match(path):
                params = {key: convertors[key].convert(match[key]) for key in convertors}
                access, api = self._access, endpoint.api
                is_guarded = api != "inference" or access.restricts(api) or bool(access.keys)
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
