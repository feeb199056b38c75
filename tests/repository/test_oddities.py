"""Files that would be misread or passed over: the server and `check` both say so."""

import json

import pytest

from tests.repository.harness import TENSORS, adder
from tests.support.repository import gives, takes, write_model
from tritoncore.backend import ServingError
from tritoncore.cli import main

LABELS = ["café", "漢字", "", "dog"]
TEXT = "\n".join(LABELS)


@pytest.fixture
def said(serve, models, caplog, capsys):
    """What the server logs as it loads 'm', and what `check` prints."""

    def said():
        server = serve(load_model=["m"], exit_on_error=False)
        main(["check", str(models / "m")])
        return server, [caplog.text, capsys.readouterr().out]

    return said


def labelled(models, content, dims=(4,)):
    output = gives("OUT", "INT32", dims, 'label_filename: "labels.txt"')
    folder = write_model(models, "m", 'backend: "adder"', TENSORS[0], output, files={"amount": "1"})
    (folder / "labels.txt").write_bytes(content)


@pytest.mark.parametrize(
    "content",
    [
        *(TEXT.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        *((TEXT.replace("\n", end) + end).encode() for end in ("\n", "\r\n", "\r")),
        (TEXT + "\r\n \r\n\x1a").encode("utf-16"),
    ],
)
def test_labels_as_editors_save_them(said, models, content):
    labelled(models, content)
    server, reports = said()
    assert server.call(server.engine.model, "m").labels == {"OUT": LABELS}
    assert not any("labels.txt" in report for report in reports)


@pytest.mark.parametrize(
    ("content", "dims", "warning"),
    [
        ("a\ncafé\nb\nc".encode("cp1252"), [4], "line 2 of 'labels.txt' is not UTF-8"),
        ("漢字\nb\nc\nd".encode("utf-16-le"), [4], "line 2 of 'labels.txt' is not UTF-8"),
        (b"a,b,c,d", [4], "'labels.txt' has 1 labels, but 'OUT' has 4 classes"),
        (b"label\na\nb\nc\nd", [-1, 4, 1], "'labels.txt' has 5 labels, but 'OUT' has 4 classes"),
    ],
)
def test_labels_that_would_mislead_are_named(said, models, content, dims, warning):
    labelled(models, content, dims)
    server, reports = said()
    assert server.is_ready("m")
    assert all(warning in report and "config.pbtxt:3" in report for report in reports)


@pytest.mark.parametrize(
    "place", ["1/config.pbtxt", "Config.pbtxt", "config.pbtxt.txt", "config.txt", "configs/a.pbtxt"]
)
def test_a_config_that_is_not_read_is_pointed_out(said, models, place):
    folder = adder(models, "m", 1)
    (folder / place).parent.mkdir(exist_ok=True)
    (folder / "config.pbtxt").rename(folder / place)
    assert all(f"'{place}' is ignored" in report for report in said()[1])


def test_a_config_behind_a_broken_link_is_pointed_out(said, models):
    config = adder(models, "m", 1) / "config.pbtxt"
    config.unlink()
    config.symlink_to("gone")
    assert all("a link that leads nowhere" in report for report in said()[1])


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("all/m", "it is itself a model's folder; give its parent, .*/all$"),
        ("all/m/1", "it holds a model's file"),
        ("", "its models are one level further down; give .*/all$"),
    ],
)
def test_a_folder_that_is_no_repository(serve, models, path, advice):
    version = adder(models / "all", "m", 1) / "1"
    (version / "model.py").touch()
    (version / "helpers").mkdir()
    with pytest.raises(ServingError, match="(?m)is no repository: " + advice):
        serve(model_repository=[str(models / path)], model_control_mode="none")


def stateful(models, content):
    state = (
        'sequence_batching { state { input_name: "S" output_name: "T" data_type: TYPE_INT8 '
        'dims: [2] initial_state { name: "warm" data_type: TYPE_INT8 dims: [2] data_file: "f" } } }'
    )
    (folder := adder(models, "m", 1, state) / "initial_state").mkdir()
    (folder / "f").write_bytes(content)


def test_a_short_initial_state_is_reported_under_its_name(serve, models):
    stateful(models, b"a")
    with pytest.raises(ServingError, match=r"'f', the initial state 'warm' of 'S', has 1 bytes"):
        serve().load("m")


def test_the_start_of_a_long_initial_state_is_taken(serve, models):
    stateful(models, b"\1\2\3")
    server = serve(load_model=["m"])
    server.infer("m", sequence_id=1, sequence_start=True, sequence_end=True)
    ((inputs,),) = next(iter(server.backend.batches.values()))
    assert inputs["S"].tolist() == [1, 2]


@pytest.mark.parametrize("kept", [[], ["input"], ["output"]])
def test_an_override_that_loses_the_tensors_is_refused(serve, models, kept):
    adder(models, "m", 1)
    server = serve(load_model=["m"])
    tensors = {kind: [{"name": "X", "data_type": "TYPE_INT32", "dims": [1]}] for kind in kept}
    with pytest.raises(ServingError, match="leaves the model with no"):
        server.load("m", json.dumps({"backend": "adder", "max_batch_size": 16, **tensors}))
    assert server.infer("m") == 1


def test_a_model_that_never_had_outputs_may_be_overridden(serve, models):
    write_model(models, "m", 'backend: "adder"', takes("IN", "INT32", [1]), files={"amount": "1"})
    server = serve(load_model=["m"])
    inputs = [{"name": "IN", "data_type": "TYPE_INT32", "dims": [2]}]
    server.load("m", json.dumps({"backend": "adder", "input": inputs}))
    assert server.call(server.engine.model, "m").config.input[0].dims == [2]
