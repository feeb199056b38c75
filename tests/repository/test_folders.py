import pytest

from tritoncore.config import parse_config_json
from tritoncore.errors import ServingError
from tritoncore.repository import folders


def touch(folder, *paths):
    for path in paths:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(path)


def test_only_plain_numbers_are_versions(tmp_path):
    touch(tmp_path, "0/m", "2/m", "10/m", "007/m", "-1/m", "v3/m", "\u0663/m", "4")
    assert folders.version_numbers(tmp_path) == [0, 2, 10]


def test_hidden_folders_and_files_are_not_models(tmp_path):
    touch(tmp_path, "a/x", ".git/x", "lost+found/x", "README")
    assert folders.model_names(tmp_path) == ["a"]


@pytest.mark.parametrize(
    ("policy", "chosen"),
    [
        ("{}", [10]),
        ('{"latest": {"num_versions": 2}}', [2, 10]),
        ('{"latest": {"num_versions": 9}}', [1, 2, 10]),
        ('{"all": {}}', [1, 2, 10]),
        ('{"specific": {"versions": [10, 1, 5]}}', [1, 10]),
    ],
)
def test_version_policies(policy, chosen):
    config = parse_config_json(f'{{"version_policy": {policy}}}')
    assert folders.select_versions(config, [1, 2, 10]) == chosen


def test_policy_that_selects_nothing_says_what_there_is():
    config = parse_config_json('{"version_policy": {"specific": {"versions": [5]}}}')
    with pytest.raises(ServingError, match=r"\[5\].*\[1, 2\]"):
        folders.select_versions(config, [1, 2])


def test_named_config_comes_first_where_it_exists(tmp_path):
    touch(tmp_path, "config.pbtxt", "configs/big.pbtxt")
    assert folders.config_path(tmp_path, "big") == tmp_path / "configs/big.pbtxt"
    assert folders.config_path(tmp_path, "small") == tmp_path / "config.pbtxt"


def test_labels_keep_their_line_numbers(tmp_path):
    (tmp_path / "l.txt").write_bytes(b"\xef\xbb\xbfash\r\n\r\nsweet\x0cgum\n")
    config = parse_config_json('{"output": [{"name": "O", "label_filename": "l.txt"}]}')
    assert folders.read_labels(tmp_path, config) == {"O": ["ash", "", "sweet\x0cgum"]}


def test_bytecode_is_not_a_change(tmp_path):
    touch(tmp_path, "1/model.py", "1/pkg/a.py")
    before = folders.fingerprint(tmp_path)
    touch(tmp_path, "1/__pycache__/model.pyc", "1/pkg/__pycache__/a.pyc")
    assert folders.fingerprint(tmp_path) == before


def test_fingerprint_follows_links_and_survives_loops(tmp_path):
    touch(tmp_path, "blob", "model/1/x")
    model = tmp_path / "model"
    (model / "1/weights").symlink_to(tmp_path / "blob")
    (model / "1/loop").symlink_to(model)
    (model / "1/dangling").symlink_to("nowhere")
    (model / "1/self").symlink_to("self")
    before = folders.fingerprint(model)
    (tmp_path / "blob").write_text("new weights")
    assert folders.fingerprint(model) != before


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_labels_in_any_encoding_that_a_config_may_have(tmp_path, encoding, newline):
    (tmp_path / "labels").write_bytes(f"ash{newline}érable{newline}".encode(encoding))
    config = parse_config_json('{"output": [{"name": "O", "label_filename": "labels"}]}')
    assert folders.read_labels(tmp_path, config) == {"O": ["ash", "érable"]}
