"""`tritoncore explain`: ask a running server where its models' time goes."""

import argparse
import json
import sys
import time
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import Request, urlopen

from tritoncore.config.problems import printable
from tritoncore.metrics.findings import explain
from tritoncore.metrics.units import duration

_TIMEOUT_SECS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", default="", metavar="MODEL", help="By default, all")
    parser.add_argument("--url", default="localhost:8000", help="The server's HTTP port")
    parser.add_argument(
        "--watch",
        type=duration,
        default="3s",
        metavar="TIME",
        help="How long to watch; 0 describes all the time since each model was loaded",
    )
    parser.add_argument(
        "--header",
        type=_header,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="For a server that restricts its statistics",
    )
    parser.add_argument("--json", action="store_true", help="Print the facts instead")


def run(options: argparse.Namespace) -> int:
    base = options.url.rstrip("/") if "://" in options.url else f"http://{options.url.rstrip('/')}"
    path = f"/v2/models/{quote(options.model, safe='')}/explain" if options.model else "/v2/explain"
    try:
        request = Request(base + path, headers=dict(options.header))
        before = _fetch(request) if options.watch else []
        time.sleep(options.watch)
        models = _since(before, _fetch(request), options.watch)
    except HTTPError as error:
        text = error.read(500).decode(errors="replace")
        return _fail(f"{base}{path} answered {error.code}: {text}")
    except (OSError, ValueError, KeyError, HTTPException) as error:
        return _fail(
            f"no tritoncore server answers at {base} ({error}); give its HTTP port in --url"
        )
    if options.json:
        print(json.dumps({"models": models}, indent=2))
    else:
        texts = ["\n".join(map(printable, explain(model, models))) for model in models]
        print("\n\n".join(texts) or "The server has no models.")
    return 0


def _header(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError("it takes NAME=VALUE")
    return name, value


def _fetch(request: Request) -> Any:
    with urlopen(request, timeout=_TIMEOUT_SECS) as response:
        return json.load(response)["models"]


def _since(before: list[Any], models: list[Any], secs: float) -> list[Any]:
    """A model that had no requests meanwhile, or was reloaded, keeps its whole counts."""
    earlier = {(each["name"], each["version"]): each["counts"] for each in before}
    for model in models:
        model["watched_secs"] = None
        if old := earlier.get((model["name"], model["version"])):
            new = {name: count - old[name] for name, count in model["counts"].items()}
            if new["requests"] > 0 and (new["instance_ns"] >= secs * 1e9 or model["steps"]):
                model |= {"counts": new, "watched_secs": secs}
    return models


def _fail(message: str) -> int:
    print(f"tritoncore explain: {printable(message)}", file=sys.stderr)
    return 1
