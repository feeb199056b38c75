"""`tritoncore dev`: a server for someone who is writing its models."""

import argparse
import asyncio
import ipaddress
import os
import sys
import textwrap
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import NoReturn

from tritoncore import logs
from tritoncore.cli import serve
from tritoncore.config.samples import BEARER, Keys, sample
from tritoncore.engine import Engine
from tritoncore.errors import ServingError

_LOOK_SECS = 0.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    serve.add_arguments(parser)
    parser.set_defaults(
        http_address="127.0.0.1",
        grpc_address="127.0.0.1",
        model_control_mode="poll",
        repository_poll_secs=0.3,
        exit_on_error=False,
        # A model that waits at a breakpoint is not worth waiting for.
        exit_timeout_secs=3,
    )


def run(options: argparse.Namespace) -> NoReturn:
    for name, host in vars(options).items():
        if name.endswith("_address") and host is not None and not _is_loopback(host):
            flag = f"--{name.replace('_', '-')}"
            print(f"tritoncore dev: {flag} must be loopback; use tritoncore serve", file=sys.stderr)
            sys.exit(2)
    with suppress(OSError):
        # Python workers open it when they reach a breakpoint.
        os.environ["TRITONCORE_TERMINAL"] = os.ttyname(0)
    serve.run(options, partial(_narrate, options))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


async def _narrate(
    options: argparse.Namespace, engine: Engine, addresses: Mapping[str, str]
) -> None:
    """Prints a model's request, or what is wrong with it, whenever that changes."""
    if "http" not in addresses:
        return
    is_tls = options.http_use_ssl or options.http_use_ssl_mutual
    url = f"http{'s' * is_tls}://{addresses['http']}"
    keys = BEARER if options.api_key_file else {}
    page = f" The page is at {url}/" * options.allow_http_page
    print(f"\nModels reload when you save them.{page}\n", flush=True)
    told: dict[str, str] = {}
    while True:
        problems: dict[str, str] = {}
        for row in await engine.control.model_status():
            if row["state"] in ("READY", "UNAVAILABLE") and row.get("reason") != "unloaded":
                problems[row["name"]] = problems.get(row["name"]) or row.get("reason", "")
        for name, problem in problems.items():
            with suppress(ServingError):
                text = f"{name}: {problem}" if problem else _invitation(engine, name, url, keys)
                if told.get(name) != text:
                    told[name] = text
                    print("\n".join(map(logs.as_text, text.split("\n"))) + "\n", flush=True)
        await asyncio.sleep(_LOOK_SECS * (1 + len(problems) / 10))


def _invitation(engine: Engine, name: str, url: str, keys: Keys) -> str:
    model = engine.model(name)
    command = sample(model.config, model.metadata(), url, keys).curl
    return f"{name} is ready:\n{textwrap.indent(command, '  ')}"
