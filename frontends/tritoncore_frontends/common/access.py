"""Restricted APIs: groups of routes that answer only to a request with the right key."""

import argparse
import hashlib
import hmac
import ipaddress
import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tritoncore.config.samples import BEARER, Keys
from tritoncore.errors import Code, ServingError, invalid
from tritoncore.flags import Group
from tritoncore.settings import Settings
from tritoncore_frontends.common.keys import ApiKeys

logger = logging.getLogger("tritoncore.frontends")

APIS = (
    "health",
    "metadata",
    "inference",
    "shared-memory",
    "model-config",
    "model-repository",
    "statistics",
    "trace",
    "logging",
)
_RULE = re.compile(r"([^:=]+):([\w.-]+)=(.+)", re.ASCII | re.DOTALL)


@dataclass(frozen=True, slots=True)
class Restriction:
    """Only a digest of the key is kept, so no log line or traceback can show the key."""

    apis: tuple[str, ...]
    header: str
    digest: bytes = field(repr=False)


def add_restriction_flags(group: Group, flag: str) -> None:
    """Adds `flag` and `flag`-file. Both append a `Restriction` to the option named after `flag`."""
    rules = group.add_argument(
        flag,
        action="append",
        default=[],
        type=_rule_with_key,
        metavar="APIS:HEADER=KEY",
        help=f"Require a key for these comma-separated APIs: {', '.join(APIS)}. May be repeated.",
    )
    group.add_argument(
        f"{flag}-file",
        action="append",
        dest=rules.dest,
        type=_rule_with_key_file,
        metavar="APIS:HEADER=PATH",
        help=f"Like {flag}, but reads the key from a file, which keeps it out of the process list.",
    )


class Access:
    """One frontend's restrictions. gRPC's headers have the prefix "triton-grpc-protocol-"."""

    def __init__(
        self,
        restrictions: Iterable[Restriction],
        header_prefix: str = "",
        apis: Iterable[str] = (),
        keys: ApiKeys | None = None,
    ) -> None:
        """`apis` are those that plugins' routes add."""
        known = dict.fromkeys([*APIS, *apis])
        self.keys = keys
        self._noun = "protocol" if header_prefix else "API"
        self._rules: dict[str, tuple[str, bytes]] = {}
        for restriction in restrictions:
            for api in restriction.apis:
                if api not in known:
                    raise invalid(
                        f"cannot restrict the unknown API {api!r}; use {', '.join(known)}"
                    )
                if api in self._rules:
                    raise invalid(f"the API '{api}' is restricted twice; give it one key")
                self._rules[api] = header_prefix + restriction.header, restriction.digest
        self.secret_headers = frozenset(header for header, _ in self._rules.values())
        if keys:
            self.secret_headers |= {"authorization"}

    def restricts(self, api: str) -> bool:
        return api in self._rules

    def variables(self, api: str) -> Keys:
        """The keys that a client of this API has to send, for code that people copy."""
        named = {self._rules[api][0]: ("", "RESTRICTED_KEY")} if api in self._rules else {}
        return {**BEARER, **named} if self.keys else named

    def check(self, api: str, headers: Mapping[str, str | bytes]) -> None:
        """Raises PERMISSION_DENIED unless `headers`, with lower-case names, unlock the API."""
        if api not in self._rules:
            return
        header, digest = self._rules[api]
        if not hmac.compare_digest(_digest(headers.get(header, b"")), digest):
            raise ServingError(
                f"This {self._noun} is restricted, expecting header '{header}' "
                f"with the key to the {api} API",
                Code.PERMISSION_DENIED,
            )


def warn_of_open_uploads(settings: Settings, access: Access, host: str, flag: str) -> None:
    """For a frontend that listens on `host` without client certificates; `flag` restricts it."""
    if (
        settings.model_control_mode == "explicit"
        and settings.allow_model_upload
        and not access.restricts("model-repository")
        and not access.keys
        and not is_loopback(host)
    ):
        logger.warning(
            "anyone who can reach %s can upload a model, and so run code on this machine; "
            "require a key with --api-key-file or %s=model-repository:HEADER=KEY, or pass "
            "--allow-model-upload=false",
            host,
            flag,
        )


def warn_of_one_sided_keys(http: Iterable[Restriction], grpc: Iterable[Restriction]) -> None:
    """For a server that has both ports open."""
    on_http, on_grpc = ({api for rule in rules for api in rule.apis} for rules in (http, grpc))
    for guarded, left, port, flag in (
        ("HTTP", on_http - on_grpc, "gRPC", "--grpc-restricted-protocol"),
        ("gRPC", on_grpc - on_http, "HTTP", "--http-restricted-api"),
    ):
        if apis := ", ".join(api for api in APIS if api in left):
            logger.warning(
                "%s needs a key for %s, but %s serves the same without that key; "
                "add %s, or pass --allow-%s=false",
                *(guarded, apis, port, flag, port.lower()),
            )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def _digest(key: str | bytes) -> bytes:
    # Digests have one length, so comparing them does not give the key's length away.
    raw = key.encode(errors="surrogateescape") if isinstance(key, str) else key
    return hashlib.sha256(raw).digest()


def _split_rule(text: str) -> tuple[tuple[str, ...], str, str]:
    # No message here quotes the text, which may hold a key.
    match = _RULE.fullmatch(text)
    if match is None:
        raise argparse.ArgumentTypeError("expected <apis>:<header>=<value>")
    return tuple(api.strip() for api in match[1].split(",")), match[2].lower(), match[3]


def _rule_with_key(text: str) -> Restriction:
    apis, header, key = _split_rule(text)
    return Restriction(apis, header, _digest(key))


def _rule_with_key_file(text: str) -> Restriction:
    apis, header, path = _split_rule(text)
    try:
        key = Path(path).read_bytes().strip()
    except OSError as error:
        raise argparse.ArgumentTypeError(
            f"cannot read the key file for '{header}': {error.strerror}"
        ) from None
    if not key:
        raise argparse.ArgumentTypeError(f"the key file for '{header}' is empty")
    return Restriction(apis, header, _digest(key))
