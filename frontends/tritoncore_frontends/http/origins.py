"""What web pages of other origins may do: nothing, unless the operator has named them."""

import ipaddress
import logging
import re
from collections.abc import Iterable
from urllib.parse import urlsplit

from tritoncore.errors import Code, ServingError
from tritoncore_frontends.http.exchange import Exchange

logger = logging.getLogger("tritoncore.http")

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/*,\s]+")
_HEADER_NAMES = re.compile(rb"[\w!#$%&'*+.^`|~, -]*")


class Origins:
    def __init__(self, allowed: Iterable[str]) -> None:
        self.allowed = {origin.lower().rstrip("/") for origin in allowed}
        for origin in self.allowed:
            if not _ORIGIN.fullmatch(origin) and origin != "null":
                logger.warning(
                    "--http-allowed-origin=%s matches no page: an origin is one SCHEME://HOST or "
                    "SCHEME://HOST:PORT, without a path or a wildcard",
                    origin,
                )

    def share(self, exchange: Exchange) -> bool:
        """Lets an allowed origin read any answer. Returns whether this is its preflight."""
        exchange.cors_headers = b"Vary: Origin\r\n"
        origin = _text(exchange, b"origin")
        if origin not in self.allowed:
            return False
        exchange.cors_headers += (
            b"Access-Control-Allow-Origin: %b\r\nAccess-Control-Expose-Headers: *\r\n"
            % origin.encode("latin-1")
        )
        is_asking = b"access-control-request-method" in exchange.headers
        return is_asking and exchange.method == b"OPTIONS"

    def check_control(self, exchange: Exchange) -> None:
        """Any web page can make a browser POST to any address, and the browser then says so."""
        if origin := _text(exchange, b"origin"):
            if origin in self.allowed or _is_own_origin(origin, _text(exchange, b"host")):
                return
        elif _text(exchange, b"sec-fetch-site") in ("", "none", "same-origin"):
            return
        raise ServingError(
            f"a web page of the origin {origin or 'null'!r:.200} may not control this server; "
            "if it is yours, pass --http-allowed-origin",
            Code.PERMISSION_DENIED,
        )


def answer_preflight(exchange: Exchange) -> None:
    """The request that follows is checked like any other."""
    lines = b"Access-Control-Max-Age: 600\r\n"
    for granted, asked in ((b"Methods", b"method"), (b"Headers", b"headers")):
        names = exchange.headers.get(b"access-control-request-" + asked, b"").strip()
        if names and _HEADER_NAMES.fullmatch(names):
            lines += b"Access-Control-Allow-%b: %b\r\n" % (granted, names)
    exchange.respond(200, lines, ())


def _text(exchange: Exchange, header: bytes) -> str:
    return exchange.headers.get(header, b"").decode("latin-1").strip().lower()


def _is_own_origin(origin: str, host: str) -> bool:
    """A DNS name proves nothing: whoever owns it can point it at this server (DNS rebinding)."""
    try:
        parts = urlsplit(origin)
        if parts.hostname != "localhost":
            ipaddress.ip_address(parts.hostname or "")
    except ValueError:
        return False
    return parts.netloc == host
