"""The `tritoncore` command. Each subcommand is a module with `add_arguments` and `run`."""

import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module, metadata

from tritoncore.cli.parser import Parser

_COMMANDS = {
    "serve": "Serve a model repository. Takes the flags of tritonserver.",
    "dev": "Serve models while you write them: they reload on save, and breakpoint() works.",
    "check": "Find the mistakes in a repository, a model's folder or a config file.",
    "explain": "Ask a running server where its models' time goes, and what would help.",
    "tune": "Choose a model's instances and threads, by trying them under load.",
    "doctor": "Show the backends, GPUs and CPUs that a server would find here.",
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if not arguments or arguments[0] not in _COMMANDS:
        return _explain(arguments)
    name = arguments.pop(0)
    if name in ("serve", "dev"):
        # Until the server is there to be stopped there is nothing to clean up.
        for number in stop_signals():
            signal.signal(number, lambda *_: os._exit(0))
    elif isinstance(sys.stdout, io.TextIOWrapper):
        # A printed config must be UTF-8, whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    # Only the chosen command is imported, so that none pays for another's libraries.
    command = import_module(f"{__name__}.{name}")
    parser = Parser(f"tritoncore {name}", _COMMANDS[name])
    command.add_arguments(parser)
    status: int = command.run(parser.parse_args(arguments))
    return status


def stop_signals() -> list[signal.Signals]:
    """Under `nohup`, SIGHUP stays ignored."""
    hangs_up = signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * hangs_up]


def _explain(arguments: list[str]) -> int:
    parser = Parser("tritoncore", "An inference server that is compatible with Triton.")
    parser.add_argument(
        "--version", action="version", version=f"tritoncore {metadata.version('tritoncore')}"
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary, description=summary)
    parser.parse_args(arguments)
    parser.print_help(sys.stderr)
    return 2
