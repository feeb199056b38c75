"""`tritoncore serve`: an engine and its frontends, from the first flag to the last signal."""

import argparse
import asyncio
import logging
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from functools import cache
from importlib import metadata
from typing import NoReturn, Protocol, TypeAlias

import uvloop

from tritoncore import logs
from tritoncore.cli import process
from tritoncore.cli.core_flags import add_core_flags, add_legacy_flags
from tritoncore.cli.options import core_settings, idle_flag_warnings, log_settings
from tritoncore.devices.heap import keep_freed_buffers
from tritoncore.engine import Engine
from tritoncore.errors import ServingError, invalid
from tritoncore.flags import no_effect_warnings
from tritoncore.log_writer import LogWriter
from tritoncore.settings import Settings

logger = logging.getLogger(__name__)

Companion: TypeAlias = Callable[[Engine, Mapping[str, str]], Awaitable[None]]
"""Runs from the end of start-up until shutdown. It is given each frontend's address."""

_TRITONS_NAMES = {
    "grpc": "GRPCInferenceService",
    "http": "HTTPService",
    "metrics": "Metrics Service",
}


class Frontend(Protocol):
    """A module in the entry-point group `tritoncore.frontends`."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None: ...

    def serve(
        self, engine: Engine, options: argparse.Namespace
    ) -> AbstractAsyncContextManager[str | None]:
        """Listens, and yields its address, or None if a flag has turned it off."""


@cache
def _frontends() -> dict[str, Frontend]:
    entries = metadata.entry_points(group="tritoncore.frontends")
    in_order = sorted(entries, key=lambda entry: (entry.name != "http", entry.name))
    return {entry.name: entry.load() for entry in in_order}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s SOURCE ... [FLAG ...]"
    parser.add_argument(
        "sources",
        nargs="*",
        metavar="SOURCE",
        help="What to serve: a folder of models, a model file, hf:OWNER/NAME or a bucket.",
    )
    add_core_flags(parser)
    for frontend in _frontends().values():
        frontend.add_arguments(parser)
    add_legacy_flags(parser)


def run(options: argparse.Namespace, companion: Companion | None = None) -> NoReturn:
    try:
        settings = core_settings(options)
        log = logs.start_logging(log_settings(options))
    except ServingError as error:
        _report(error)
        sys.exit(2)
    for warning in (*no_effect_warnings(options), *idle_flag_warnings(settings)):
        logger.warning("%s", warning)
    process.raise_open_file_limit()
    keep_freed_buffers()
    loop = uvloop.new_event_loop()
    shutdown = process.Shutdown(loop, settings.exit_timeout_secs)
    try:
        loop.run_until_complete(_serve(settings, options, shutdown, log, companion))
    except (ServingError, OSError) as error:
        shutdown.fail()
        _report(error)
    except Exception:
        shutdown.fail()
        logger.exception("the server failed")
    shutdown.exit()


def _report(error: Exception) -> None:
    """On stderr whatever the log settings are, since that is where a failed command is read."""
    if logs.get_log_settings()["log_file"]:
        logger.error("%s", error)
    for handler in logging.getLogger().handlers:
        handler.flush()
    print(f"tritoncore serve: {logs.as_text(str(error))}", file=sys.stderr, flush=True)


async def _serve(
    settings: Settings,
    options: argparse.Namespace,
    shutdown: process.Shutdown,
    log: LogWriter,
    companion: Companion | None,
) -> None:
    engine = Engine(settings)
    engine.metrics.watch_series(
        "tritoncore_log_dropped_records_total",
        "counter",
        "Log records that were lost because the log could not take them",
        lambda: [({}, log.dropped)],
    )
    # The ports open first and close last: probes are answered during loading and draining.
    async with AsyncExitStack() as frontends:
        addresses = {}
        for name, frontend in _frontends().items():
            if address := await frontends.enter_async_context(frontend.serve(engine, options)):
                addresses[name] = address
        if not addresses.keys() - {"metrics"}:
            raise invalid("nothing could be served: --allow-http and --allow-grpc are both false")
        process.freeze_existing_objects()

        starting = asyncio.create_task(_start(engine, addresses, companion))
        signalled = asyncio.create_task(shutdown.requested.wait())
        try:
            await asyncio.wait([starting, signalled], return_when=asyncio.FIRST_COMPLETED)
            if starting.done():
                starting.result()
            await signalled
            logger.info("shutting down; a second signal exits at once")
        except Exception:
            shutdown.fail()
            raise
        finally:
            starting.cancel()
            await engine.stop()


async def _start(engine: Engine, addresses: Mapping[str, str], companion: Companion | None) -> None:
    await engine.start()
    settings = engine.settings
    # A model that may be unloaded has to stay within the collector's reach.
    if settings.model_control_mode == "none" and not settings.unload_idle_secs:
        process.freeze_existing_objects()
    models = [
        (entry["name"], entry.get("version", ""), f"{entry['state']} {entry.get('reason', '')}")
        for entry in await engine.repository.index()
        if entry.get("state")
    ]
    logger.info(
        "tritoncore %s is %s\n%s\n\n%s",
        metadata.version("tritoncore"),
        "ready" if engine.ready else "up, but not ready",
        _table([("Model", "Version", "Status"), *models]) if models else "No model is loaded.",
        _table([("Service", "Address"), *addresses.items()]),
    )
    # Scripts wait for these words, which Triton logs once its models have loaded.
    for name, address in addresses.items():
        logger.info("Started %s at %s", _TRITONS_NAMES.get(name, name), address)
    if companion:
        await companion(engine, addresses)


def _table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[" ".join(cell.split()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
