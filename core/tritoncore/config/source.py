"""The text of a config file: its encoding, and the line on which each field stands.

Protobuf parses the text but keeps no positions. The scanner here only finds them.
"""

import codecs
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, cast

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from tritoncore.config.problems import ConfigError, FieldPath, Problem, Severity
from tritoncore.config.schema import ModelConfig

MAX_CONFIG_BYTES = 16 << 20
_LONGEST_QUOTE = 160

_STRING = r""""(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?"""
_IGNORED = re.compile(rf"({_STRING})|#[^\n]*|[\ufeff\u200b]|(-)[ \t]+(?=\d)")
_TOKEN = re.compile(rf"{_STRING}|[\w.+-]+|\S")
_OCTAL = re.compile(r"-?0[0-7]{1,30}")
_PATH_START = re.compile(r".([A-Za-z]:|\.\.?|\$\$TRITON_MODEL_DIRECTORY)\\")
_LETTER_ESCAPE = re.compile(r"\\[abfnrtv]")

# Bad bytes become a character that no text holds: harmless in comments, reported elsewhere.
_AS_SURROGATE = "tritoncore.surrogate"
codecs.register_error(
    _AS_SURROGATE, lambda error: ("\udcff", cast("UnicodeDecodeError", error).end)
)


class Token(NamedTuple):
    text: str
    line: int
    column: int  # Both count from 1, as protobuf's errors do.

    @property
    def is_string(self) -> bool:
        return self.text[0] in "\"'"


class Source:
    def __init__(self, content: bytes, path: Path | None = None) -> None:
        self.path = path
        text = decode_text(content, _AS_SURROGATE)
        self._lines = text.split("\n")
        # What protobuf is given: the same lines, less comments, invisible marks and the
        # space in "- 1", which only its C++ parser allows.
        self.code = _IGNORED.sub(lambda match: match[1] or match[2] or " ", text).split("\n")

    @classmethod
    def read(cls, path: Path) -> "Source":
        try:
            with path.open("rb") as file:
                content = file.read(MAX_CONFIG_BYTES + 1)
        except OSError as error:
            message = f"cannot read the config: {error.strerror}"
            fix = "check the path and its permissions"
            raise ConfigError([Problem(Severity.ERROR, message, fix, path)]) from error
        if len(content) > MAX_CONFIG_BYTES:
            message = f"a config cannot be larger than {MAX_CONFIG_BYTES >> 20} MiB"
            fix = "check that this is a config.pbtxt, not a model file"
            raise ConfigError([Problem(Severity.ERROR, message, fix, path)])
        return cls(content, path)

    def tokens(self) -> Iterator[Token]:
        for number, line in enumerate(self.code, start=1):
            for match in _TOKEN.finditer(line):
                yield Token(match[0], number, match.start() + 1)

    def quote(self, line: int) -> str:
        return shorten(self._lines[line - 1].strip())

    def error(self, line: int, message: str, fix: str) -> Problem:
        return Problem(Severity.ERROR, message, fix, self.path, line, self.quote(line))


def shorten(text: str) -> str:
    return text[:_LONGEST_QUOTE] + ("..." if len(text) > _LONGEST_QUOTE else "")


def decode_text(content: bytes, errors: str) -> str:
    """A user's file in UTF-8, UTF-16 or UTF-32, with plain line ends and no end-of-file mark."""
    text = content.decode(json.detect_encoding(content), errors)
    return re.sub(r"\r+\n|\r", "\n", text).rstrip("\x1a\0")


def locate(
    problems: Iterable[Problem], path: Path | None, *, with_text_warnings: bool = False
) -> list[Problem]:
    """Give each problem the line of its field, or of the nearest block around it.

    The text's own warnings are about what protobuf reads, without a word, as something else.
    """
    problems = list(problems)
    if path is None or not (problems or with_text_warnings):
        return problems
    try:
        source = Source.read(path)
    except ConfigError:
        return problems
    scan = _scan(source)
    for line, message, fix in scan.warnings if with_text_warnings else ():
        problems.append(replace(source.error(line, message, fix), severity=Severity.WARNING))

    def located(problem: Problem) -> Problem:
        for depth in range(len(problem.field), 0, -1):
            if line := scan.lines.get(problem.field[:depth]):
                return replace(problem, file=path, line=line, text=source.quote(line))
        return replace(problem, file=path)

    return sorted(
        (problem if problem.file else located(problem) for problem in problems),
        key=lambda problem: problem.line or 0,
    )


@dataclass
class _Block:
    """A message whose closing brace the scanner has yet to reach."""

    descriptor: Descriptor | None
    label: str | int = ""  # Its index in a list, or its key in a map.
    current: FieldDescriptor | None = None
    lines: dict[FieldPath, int] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    warnings: list[tuple[int, str, str]] = field(default_factory=list)
    """The line, message and fix of each, at any depth."""

    @property
    def is_map_entry(self) -> bool:
        return self.descriptor is not None and self.descriptor.GetOptions().map_entry


def _scan(source: Source) -> _Block:
    """Finds the line of every field in a text that protobuf accepts."""
    stack = [_Block(ModelConfig.DESCRIPTOR)]
    previous = Token("{", 0, 0)
    for token in source.tokens():
        block = stack[-1]
        if token.text in ("{", "<"):
            stack.append(_open(block, token.line))
        elif token.text in ("}", ">") and len(stack) > 1:
            _close(stack.pop(), stack[-1])
        elif block.descriptor and token.text in block.descriptor.fields_by_name:
            block.current = block.descriptor.fields_by_name[token.text]
            block.lines.setdefault((token.text,), token.line)
        elif block.is_map_entry and block.current and block.current.name == "key":
            if token.is_string:  # Strings in a row are joined.
                start = block.label if isinstance(block.label, str) else ""
                block.label = start + token.text[1:-1]
            elif token.text.isdecimal():
                block.label = int(token.text[:20])
        if block.current and (surprise := _surprise(block.current, previous, token)):
            block.warnings.append((token.line, *surprise))
        previous = token
    return stack[0]


def _surprise(field: FieldDescriptor, previous: Token, token: Token) -> tuple[str, str] | None:
    """A message and a fix, for a literal that is unlikely to mean what it parses as."""
    text = token.text
    if _OCTAL.fullmatch(text) and field.type not in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
        if int(text, 8) != int(text, 10):
            message = f"{text} starts with 0, so it is octal and means {int(text, 8)}"
            return message, "leave out leading zeros, and commas between thousands"
        if previous.text == "," and len(text) == 3:
            return f"{text} is an entry of its own", "leave out commas between thousands"
    elif token.is_string and previous.is_string and field.is_repeated:
        return "two strings with no comma between them are joined into one", "add the comma"
    elif token.is_string and _is_windows_path(field, text):
        return f"a backslash in {shorten(text)} starts an escape", "write / between folders"
    return None


def _is_windows_path(field: FieldDescriptor, literal: str) -> bool:
    is_path = field.name.endswith(("filename", "file")) or _PATH_START.match(literal)
    return bool(is_path and _LETTER_ESCAPE.search(literal.replace("\\\\", "")))


def _open(parent: _Block, line: int) -> _Block:
    if parent.current is None:
        return _Block(None)
    index = parent.counts[parent.current.name]
    parent.counts[parent.current.name] += 1
    return _Block(parent.current.message_type, index, lines={(): line})


def _close(block: _Block, parent: _Block) -> None:
    if parent.current is None:
        return
    prefix: FieldPath = (parent.current.name,)
    if parent.current.is_repeated:
        prefix += (block.label,)
    parent.warnings += block.warnings
    if block.is_map_entry and ("key",) in block.lines and prefix in parent.lines:
        key = shorten(repr(block.label))
        message = f"{parent.current.name} has the key {key} more than once, so only the last counts"
        parent.warnings.append((block.lines[("key",)], message, "remove the others"))
    for path, line in block.lines.items():
        # A map's value stands directly under its key: ("parameters", "name", "string_value").
        parent.lines[prefix + (path[1:] if block.is_map_entry else path)] = line
    # A list entry is best recognised by the line that names it.
    for naming in ("name", "key", "model_name", "input_name"):
        if (naming,) in block.lines:
            parent.lines[prefix] = block.lines[(naming,)]
