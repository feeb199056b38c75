"""`--api-key-file`: bearer keys for both ports, which follow their file."""

import argparse
import hashlib
import json
import logging
import re
import threading
import time
import weakref
from collections import Counter
from pathlib import Path

from tritoncore.api import Code, ServerApi, ServingError
from tritoncore.flags import Group

logger = logging.getLogger("tritoncore.frontends")

MAX_FILE_BYTES = 1 << 20
_LOOK_SECS = 1
_COMMENT = re.compile(r"(^|\s)#.*")


def add_key_flag(group: Group) -> None:
    group.add_argument(
        "--api-key-file",
        type=ApiKeys,
        metavar="PATH",
        help="Require 'Authorization: Bearer KEY' on both ports, with one of this file's keys, one "
        "on each line. Changes to the file apply without a restart.",
    )


class ApiKeys:
    """Only digests are kept: no traceback can show a key, and a look-up's time tells nothing."""

    def __init__(self, path: str) -> None:
        self._path = Path(path).absolute()
        self._refusals = Counter({"http": 0, "grpc": 0})
        self._applied = self._seen = _read(self._path)
        if isinstance(self._applied, str):
            raise argparse.ArgumentTypeError(self._applied)
        self._digests = self._applied
        threading.Thread(target=_follow, args=[weakref.ref(self)], name="keys", daemon=True).start()

    def report_to(self, server: ServerApi) -> None:
        server.add_counter(
            "tritoncore_key_refusals_total",
            "Requests that were refused for a missing or wrong API key",
            lambda: [({"protocol": name}, count) for name, count in self._refusals.items()],
        )

    def check(self, authorization: bytes, protocol: str) -> None:
        scheme, _, key = authorization.strip().partition(b" ")
        is_bearer = scheme.lower() == b"bearer"
        if not is_bearer or hashlib.sha256(key.strip()).digest() not in self._digests:
            self._refusals[protocol] += 1
            raise ServingError(
                "the API key is not one of this server's"
                if is_bearer
                else "this server needs an API key; send the header 'Authorization: Bearer KEY'",
                Code.UNAUTHENTICATED,
            )

    def look(self) -> None:
        """A change counts when it is seen twice, so a file that is half written never does."""
        before, self._seen = self._seen, _read(self._path)
        if self._seen != before or before == self._applied:
            return
        self._applied = before
        if isinstance(before, str):
            self._digests = frozenset()
            logger.error("--api-key-file: %s; every key is refused until that is mended", before)
        else:
            self._digests = before
            logger.info("--api-key-file has changed; the number of keys is now %d", len(before))


def _follow(reference: weakref.ref[ApiKeys]) -> None:
    while keys := reference():
        keys.look()
        del keys
        time.sleep(_LOOK_SECS)


def _read(path: Path) -> frozenset[bytes] | str:
    """The keys' digests, or why there are none. That never quotes the file."""
    try:
        # A pipe gives its keys once, and would then revoke them.
        if path.exists() and not path.is_file():
            return f"{path} is not a regular file"
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
        if len(raw) > MAX_FILE_BYTES:
            return f"{path} is larger than {MAX_FILE_BYTES} bytes"
        lines = raw.decode(json.detect_encoding(raw), "replace").splitlines()
    except OSError as error:
        return f"cannot read {path}: {error.strerror}"
    keys = [_COMMENT.sub("", line).strip() for line in lines]
    for number, key in enumerate(keys, 1):
        if not re.fullmatch(r"[!-~]*", key):
            return f"line {number} of {path} is no key: a key is printable ASCII, without spaces"
    digests = frozenset(hashlib.sha256(key.encode()).digest() for key in keys if key)
    return digests or f"{path} holds no key"
