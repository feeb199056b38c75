import codecs

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tritoncore.config import ConfigError, read_config, validate_config
from tritoncore.config.source import MAX_CONFIG_BYTES
from tritoncore.errors import Code

CLEAN = """\
# A café's "model"
name: "m"  # it's here
max_batch_size: 3
input [ { name: "a#b" data_type: TYPE_FP32 dims: [ -1, 2 ] } ]
parameters { key: "place" value { string_value: "Z\\303\\274rich" } }
"""

SAVED_AS = {
    "bom": CLEAN.encode("utf-8-sig"),
    "two boms": ("\ufeff" + CLEAN).encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "crlf twice": CLEAN.replace("\n", "\r\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "utf-16 le": codecs.BOM_UTF16_LE + CLEAN.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16 be": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "utf-16 le, unmarked": CLEAN.encode("utf-16-le"),
    "utf-16 be, unmarked": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "windows-1252 comment": CLEAN.encode("cp1252"),
    "gbk comment": CLEAN.replace("café", "模型").encode("gbk"),
    "shift-jis comment": CLEAN.replace("here", "表").replace("é", "e").encode("shift_jis"),
    "no-break spaces": CLEAN.replace(": ", ":\u00a0").encode(),
    "spaced minus": CLEAN.replace("-1", "- 1").encode(),
    "end-of-file mark": CLEAN.encode() + b"\x1a",
}


@pytest.mark.parametrize("content", SAVED_AS.values(), ids=SAVED_AS)
def test_however_a_file_is_saved_it_reads_the_same(parse, content):
    config = parse(content)
    assert config == parse(CLEAN)
    assert (config.name, config.max_batch_size, config.input[0].name) == ("m", 3, "a#b")
    assert config.parameters["place"].string_value == "Zürich"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_error_has_file_line_text_and_fix(parse, config_file, encoding):
    with pytest.raises(ConfigError) as caught:
        parse('# one\r\nname: "m"\r\n  max_bach_size: 8  # rows\r\n'.encode(encoding))
    assert caught.value.code is Code.INVALID_ARGUMENT
    assert caught.value.message == (
        f"{config_file}:3: ModelConfig has no field 'max_bach_size' "
        "(in `max_bach_size: 8  # rows`); did you mean 'max_batch_size'?"
    )


@pytest.mark.parametrize(
    ("text", "line", "message", "fix"),
    [
        ("\nmax_batch_size: ${rows}", 2, "${rows} was never filled in", "template"),
        ("max_batch_size: {{ rows }}", 1, "{{ rows }} was never filled in", "template"),
        ("max_batch_size: $ROWS", 1, "$ROWS was never filled in", "put a value"),
        ("max_batch_size: MAX_BATCH", 1, "MAX_BATCH is not a valid", "placeholder"),
        ("max_batch_size:\n\ninput [ ]", 1, "'max_batch_size' has no value", "give it one"),
        ("input {\n dims:\n}", 2, "'dims' has no value", "give it one"),
        ('name: "m"\nmax_batch_size:', 2, "'max_batch_size' has no value", "give it one"),
        ('max_batch_size: "8"', 1, "not a valid value", "without quotes"),
        ("max_batch_size: 99999999999", 1, "not a valid value", "smaller"),
        ("max_batch_size = 8", 1, "'='", "use ':'"),
        ("max_batch_size 8", 1, "':' is missing after 'max_batch_size'", "max_batch_size:"),
        ("max_batch_size: 8\nmax_batch_size: 4", 2, "set twice", "keep one"),
        ("dynamic_batching {}\nsequence_batching {}", 2, "exclude each other", "keep one"),
        ("backend: python", 1, "not a valid value", 'backend: "python"'),
        ("backend: \u201cpython\u201d", 1, "typographic quotes", "straight"),
        ('name: "m\nbackend: "python"', 1, "not a valid value", "close the quotes"),
        ("input { data_type: TYPE_FLOAT32 }", 1, "not a valid DataType", "'TYPE_FP32'"),
        ("input { data_type: BYTES }", 1, "not a valid DataType", "'TYPE_STRING'"),
        ('input { data_type: "TYPE_FP32" }', 1, "not a valid DataType", "remove the quotes"),
        ("instance_group { kind: kind_gpu }", 1, "not a valid Kind", "'KIND_GPU'"),
        ("input { optional: yes }", 1, "not a valid value", "true or false"),
        ("input { dims: [ None, 3 ] }", 1, "None is not a valid value for 'dims'", "whole number"),
        ("decoupled: true", 1, "no field 'decoupled'", "inside model_transaction_policy"),
        ('parameters { key: "a" value: "b" }', 1, "'value'", 'value { string_value: "b" }'),
        ('input [\n{ name: "a" }\n{ name: "b" }\n]', 3, "comma is missing", "between"),
        ('input [\n{ name: "a" },\n]', 2, "cannot end with a comma", "remove"),
        ('input [\n{ name: "a"\n]\n', 2, "'{' is not closed", "'}'"),
        ('input [\n{ name: "a" }\noutput [ ]\n', 1, "'[' is not closed", "']'"),
        ('input {\nname: "a"\n', 1, "'{' is not closed", "'}'"),
        ('input {\nname: "a"\noutput { }', 3, "no field 'output'", "missing '}'"),
        ('name: "m"\n}', 2, "'}' closes nothing", "remove"),
        ('name: "m" // ours', 1, "does not start a comment", "'#'"),
        ('\x1b[32mname: "m"', 1, "colour codes", "plain text"),
        ('{"name": "m"}', 1, "JSON", "outer braces"),
        ('name: "m"\n<<<<<<< HEAD', 2, "merge conflict", "resolve"),
        ("version https://git-lfs.github.com/spec/v1", 1, "Git LFS", "git lfs pull"),
        ('\nname: "café"'.encode("cp1252"), 2, "not UTF-8", "save the file as UTF-8"),
    ],
)
def test_syntax_errors(parse, text, line, message, fix):
    with pytest.raises(ConfigError) as caught:
        parse(text)
    (problem,) = caught.value.problems
    assert (problem.line, message in problem.message, fix in problem.fix) == (line, True, True), (
        problem
    )


def test_all_placeholders_and_all_misspellings_are_reported_at_once(parse):
    for text in (
        'max_batch_size: ${a}\nname: "${fine}" # ${fine}\ninstance_group { count: ${b} }',
        'nmae: "m"\nbackend: "python"\ninput { data_type: FP32 }',
    ):
        with pytest.raises(ConfigError) as caught:
            parse(text)
        assert [problem.line for problem in caught.value.problems] == [1, 3]


def test_quoted_text_is_short_and_has_no_control_characters(parse):
    with pytest.raises(ConfigError) as caught:
        parse("\x1b[2J" + "x" * 100_000)
    assert caught.value.message.isprintable()
    assert len(caught.value.message) < 1000


def test_a_missing_or_huge_file_is_refused(parse, tmp_path):
    with pytest.raises(ConfigError, match="cannot read the config"):
        read_config(tmp_path / "absent")
    with pytest.raises(ConfigError, match="cannot be larger than 16 MiB"):
        parse(b" " * (MAX_CONFIG_BYTES + 1))


PIECES = 'input name dims parameters key value { } [ ] < > : , ; " \' \\ # \n -1 1e9 "a" ${x} é \0'


@settings(
    derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(st.lists(st.sampled_from(PIECES.split(" ")), max_size=12).map(" ".join) | st.binary())
def test_any_text_parses_or_is_refused_with_a_line(parse, config_file, content):
    try:
        problems = validate_config(parse(content), source=config_file)
    except ConfigError as error:
        problems = error.problems
    assert all(problem.line and problem.fix for problem in problems)
