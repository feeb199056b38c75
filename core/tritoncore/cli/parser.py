"""An argument parser whose errors are one line, and whose help shows defaults."""

import argparse
import difflib
from typing import Any, NoReturn


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str, **options: Any) -> None:
        # No abbreviations: one that works today would break when a flag is added.
        options |= {"formatter_class": _HelpFormatter, "allow_abbrev": False}
        super().__init__(prog, description=description, **options)

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        # Flags may stand between positional arguments, unless those name a command.
        parse = self.parse_known_args if self._subparsers else self.parse_known_intermixed_args
        options, unknown = parse(args, namespace)
        if unknown:
            # Without its value, which may be a key.
            word = unknown[0].partition("=")[0]
            flags = self._option_string_actions
            longer = [flag for flag in flags if flag.startswith(word)]
            close = difflib.get_close_matches(word, longer or flags, 1)
            hint = f"did you mean {close[0]}?" if close else f"see {self.prog} --help"
            self.error(f"unknown {'flag' if word.startswith('-') else 'argument'} {word}; {hint}")
        return options

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message.removeprefix('argument ')}\n")


class _HelpFormatter(argparse.HelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        text, default = action.help or "", action.default
        unset = default in (None, argparse.SUPPRESS, "", [], ())
        if unset or action.nargs == 0 or "default:" in text.lower() or "%(default" in text:
            return text
        shown = str(default).lower() if isinstance(default, bool) else str(default)
        return f"{text} (default: {shown.replace('%', '%%')})"
