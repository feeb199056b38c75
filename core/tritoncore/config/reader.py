"""Parse `config.pbtxt` with protobuf, and put its errors in the user's terms."""

import re
from pathlib import Path

from google.protobuf import text_format

from tritoncore.config.problems import ConfigError, Problem, suggest
from tritoncore.config.schema import POOL, ModelConfig
from tritoncore.config.source import Source, Token, shorten

PLACEHOLDER = re.compile(r"\$\{[^{}\n]{0,100}\}|\{\{\s*[\w.]+\s*\}\}")

_MOST_ERRORS = 20
_UNKNOWN_FIELD = re.compile(r'Message type "([\w.]+)" has no field named "(.*)"')
_UNKNOWN_VALUE = re.compile(r'Enum type "([\w.]+)" has no value named (.*)\.')
_TWICE = re.compile(r'should not have multiple "(\w+)" fields')
_EXCLUSIVE = re.compile(r'Field "(\w+)" is specified along with field "(\w+)"')
_ABOUT_STRUCTURE = re.compile(r'Expected (identifier|"[}>,:]")')
_NOT_UTF8 = re.compile("[\ud800-\udfff]")
_CLOSERS = {"{": "}", "[": "]", "<": ">"}
_SHELL_VARIABLE = re.compile(r"\$\w+")


def read_config(path: Path) -> ModelConfig:
    """Read a config as it is written, with no defaults filled in and no rules checked."""
    source = Source.read(path)
    if problems := _bad_bytes(source):
        raise ConfigError(problems[:_MOST_ERRORS])
    try:
        return _parse(source.code)
    except text_format.ParseError as error:
        problems = _placeholders(source) or _syntax_errors(source, error)
        raise ConfigError(problems[:_MOST_ERRORS]) from None


def _parse(lines: list[str]) -> ModelConfig:
    config = ModelConfig()
    try:
        text_format.Parse("\n".join(lines), config)
    except (ValueError, TypeError, OverflowError) as error:
        # A few bad values pass protobuf's parser and fail as it stores them.
        raise text_format.ParseError(str(error)) from error
    return config


def _bad_bytes(source: Source) -> list[Problem]:
    return [
        source.error(number, "this line is not UTF-8 text", "save the file as UTF-8")
        for number, line in enumerate(source.code, start=1)
        if _NOT_UTF8.search(line)
    ]


def _placeholders(source: Source) -> list[Problem]:
    return [
        source.error(
            number,
            f"the placeholder {shorten(name)} was never filled in",
            "this file is a template: put a value there, or run the script that fills it",
        )
        for number, line in enumerate(source.code, start=1)
        for name in PLACEHOLDER.findall(re.sub(r"\"[^\"]*\"|'[^']*'", "", line))
    ]


def _syntax_errors(source: Source, error: text_format.ParseError) -> list[Problem]:
    """Explain the first error, and go on past unknown names, which leave the structure whole."""
    tokens = list(source.tokens())
    lines = list(source.code)
    problems = [_explain(source, tokens, error)]
    while _is_unknown_name(error) and len(problems) < _MOST_ERRORS:
        line = problems[-1].line
        if line is None or _unbalanced([token for token in tokens if token.line == line]):
            break
        lines[line - 1] = ""
        try:
            _parse(lines)
            break
        except text_format.ParseError as later:
            error = later
        if _is_unknown_name(error):
            problems.append(_explain(source, tokens, error))
    return list(dict.fromkeys(problems))


def _is_unknown_name(error: text_format.ParseError) -> bool:
    return bool(_UNKNOWN_FIELD.search(str(error)) or _UNKNOWN_VALUE.search(str(error)))


def _explain(source: Source, tokens: list[Token], error: text_format.ParseError) -> Problem:
    # Protobuf puts the position, and often the whole line, before its reason.
    reason = re.sub(r"^\d+:\d+ : ('.*': )?", "", str(error), flags=re.DOTALL)
    position = (error.GetLine() or len(source.code) + 1, error.GetColumn() or 0)
    index = sum((token.line, token.column) < position for token in tokens)
    index = min(index, len(tokens) - 1)
    token, before = tokens[index], tokens[max(index - 2, 0) : index]

    if problem := _foreign_syntax(source, tokens, token) or _bad_name(source, token, reason):
        return problem
    if match := _TWICE.search(reason):
        return source.error(token.line, f"'{match[1]}' is set twice", "keep one of the two")
    if match := _EXCLUSIVE.search(reason):
        message = f"'{match[1]}' and '{match[2]}' exclude each other"
        return source.error(token.line, message, "keep one of the two")
    if token.text == ":" and token is tokens[-1] and before:
        return _no_value(source, before[-1])
    if not _ABOUT_STRUCTURE.match(reason) and (name := _field_of_value(tokens[:index])):
        following = tokens[index + 1].text if index + 1 < len(tokens) else ""
        starts_next_field = following in (":", "[", "{") and token.line > name.line
        if starts_next_field or (token.text in "}]>,;:" and before[-1].text == ":"):
            return _no_value(source, name)
        if token.text != "]":
            return _bad_value(source, name, token, reason)
    if token.text == "]" and before and before[-1].text == ",":
        return source.error(before[-1].line, "a list cannot end with a comma", "remove the comma")
    if 'Expected ":"' in reason and before:
        word = shorten(before[-1].text)
        return source.error(before[-1].line, f"':' is missing after '{word}'", f"write {word}: ...")
    if 'Expected ","' in reason and token.text not in "}>" and not _unbalanced(tokens):
        return source.error(token.line, "a comma is missing in a list", "put one between entries")
    if bracket := _unbalanced(tokens):
        return _bad_bracket(source, bracket)
    fix = 'a config holds `field: value`, `field: "text"`, `field: [1, 2]` and `field { ... }`'
    return source.error(token.line, _sentence(reason), fix)


def _foreign_syntax(source: Source, tokens: list[Token], token: Token) -> Problem | None:
    """Habits from other languages, and marks left by other tools."""
    line = source.code[token.line - 1]
    rest = line[token.column - 1 :]
    if token is tokens[0] and token.text == "{":
        message = "this looks like JSON, not protobuf text"
        fix = 'leave out the outer braces and the quotes around field names: name: "model"'
    elif line.startswith(("<<<<<<<", "=======", ">>>>>>>")):
        message, fix = "this line is left from a merge conflict", "resolve the conflict"
    elif line.startswith("version https:"):
        message, fix = "this is a Git LFS pointer, not the config", "run `git lfs pull`"
    elif rest.startswith(("//", "/*")):
        message, fix = f"'{rest[:2]}' does not start a comment", "use '#'"
    elif token.text in "\u201c\u201d\u2018\u2019":
        message, fix = "these are typographic quotes", 'use straight ones: "text"'
    elif token.text == "\x1b":
        message, fix = "this line holds a terminal's colour codes", "save the file as plain text"
    elif token.text == "=":
        message, fix = "'=' does not set a field", "use ':'"
    elif match := _SHELL_VARIABLE.match(rest):
        message = f"the placeholder {shorten(match[0])} was never filled in"
        fix = "put a value there"
    else:
        return None
    return source.error(token.line, message, fix)


def _bad_name(source: Source, token: Token, reason: str) -> Problem | None:
    if match := _UNKNOWN_FIELD.match(reason):
        descriptor = POOL.FindMessageTypeByName(match[1])
        name = shorten(match[2])
        fix = suggest(name, descriptor.fields_by_name)
        if name in ModelConfig.DESCRIPTOR.fields_by_name:
            fix = "it belongs at the top level: check for a missing '}' above it"
        elif home := [
            field.name
            for field in descriptor.fields
            if field.message_type and name in field.message_type.fields_by_name
        ]:
            fix = f"it belongs inside {' or '.join(f'{block} {{ }}' for block in home)}"
        return source.error(token.line, f"{descriptor.name} has no field '{name}'", fix)
    if (match := _UNKNOWN_VALUE.match(reason)) and re.fullmatch(r"\w+|\".*\"|'.*'", match[2]):
        enum = POOL.FindEnumTypeByName(match[1])
        value = shorten(match[2])
        names = [name for name in enum.values_by_name if name != "TYPE_INVALID"]
        if value.strip("\"'") in names:
            fix = "remove the quotes"
        elif value.endswith("_"):
            fix = f"this looks like an unfilled template: {suggest('', names)}"
        elif enum.name == "DataType":
            fix = suggest(_usual_type_name(value), names)
        else:
            fix = suggest(value, names)
        return source.error(token.line, f"{value} is not a valid {enum.name}", fix)
    return None


def _usual_type_name(value: str) -> str:
    name = value.strip("\"'").upper().removeprefix("TYPE_")
    name = {"BYTES": "STRING", "FLOAT": "FP32", "DOUBLE": "FP64", "BFLOAT16": "BF16"}.get(
        name, name
    )
    return f"TYPE_{name.replace('FLOAT', 'FP')}" if name else ""


def _field_of_value(tokens: list[Token]) -> Token | None:
    """The field that a value after these tokens would belong to, alone or in a list."""
    end = len(tokens)
    while end >= 2 and tokens[end - 1].text == ",":
        end -= 2
    if end and tokens[end - 1].text == "[":
        end -= 1
    elif end < len(tokens):
        return None
    return tokens[end - 2] if end >= 2 and tokens[end - 1].text == ":" else None


def _no_value(source: Source, name: Token) -> Problem:
    message = f"'{shorten(name.text)}' has no value"
    return source.error(name.line, message, "give it one, or remove it")


def _bad_value(source: Source, name: Token, value: Token, reason: str) -> Problem:
    field, text = shorten(name.text), shorten(value.text)
    if reason.startswith("Expected string"):
        fix = f'put text in quotes: {field}: "{text}"'
    elif 'Expected "{"' in reason:
        inner = f"string_value: {text}" if field == "value" else "..."
        fix = f"it takes a block: {field} {{ {inner} }}"
    elif "missing ending quote" in reason:
        fix = "close the quotes on the same line"
    elif "out of range" in reason.lower():
        fix = "use a smaller number, and no minus sign where it counts something"
    elif "integer" in reason:
        fix = "it takes a whole number, without quotes"
        if re.fullmatch(r"[A-Z][A-Z_\d]+", text):
            fix = f"{text} looks like a placeholder: put a whole number there"
    elif '"true" or "false"' in reason:
        fix = "it takes true or false, without quotes"
    else:
        fix = _sentence(reason)
    return source.error(value.line, f"{text} is not a valid value for '{field}'", fix)


def _unbalanced(tokens: list[Token]) -> Token | None:
    """The first bracket that has no partner."""
    opened: list[Token] = []
    for token in tokens:
        if token.text in _CLOSERS:
            opened.append(token)
        elif token.text in _CLOSERS.values():
            if not opened:
                return token
            if _CLOSERS[opened[-1].text] != token.text:
                return opened[-1]
            opened.pop()
    return opened[-1] if opened else None


def _bad_bracket(source: Source, bracket: Token) -> Problem:
    if closer := _CLOSERS.get(bracket.text):
        message = f"this '{bracket.text}' is not closed"
        return source.error(bracket.line, message, f"add the missing '{closer}'")
    return source.error(bracket.line, f"this '{bracket.text}' closes nothing", "remove it")


def _sentence(reason: str) -> str:
    return shorten(reason[:1].lower() + reason[1:]).rstrip(".")
