"""Files that cannot be served, in `serve` and in `check`."""

import pytest
import safetensors.torch
import torch

from tests.pytorch_backend.saving import Affine, exported, saved, scripted
from tests.support.repository import gives, takes, write_model
from tritoncore.cli import main
from tritoncore.cli.doctor import conflicts
from tritoncore.errors import ServingError

CONFIG = 'platform: "pytorch_libtorch"', takes("x", "FP32", [1]), gives("OUT", "FP32", [1])
OLD = {"_use_new_zipfile_serialization": False}
FAULTY = {
    "a state dict, which has weights but no code": saved(torch.save, {}),
    "is a state dict": saved(torch.save, Affine().state_dict(), **OLD),
    "is a pickled module": saved(torch.save, Affine()),
    "pickled module, as torch.save": saved(torch.save, Affine(), **OLD),
    "is a safetensors file": safetensors.torch.save(Affine().state_dict()),
    "is cut short": scripted(Affine())["model.pt"][:500],
    "is empty": b"",
    "was not saved by PyTorch": b"<html>",
    "run: git lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
}


@pytest.mark.parametrize("naming", FAULTY)
def test_file_is_named_for_what_it_is(load, tmp_path, capsys, naming):
    files = {"model.pt": FAULTY[naming]}
    with pytest.raises(ServingError, match=naming):
        load(files, *CONFIG)
    assert main(["check", str(write_model(tmp_path, "m", *CONFIG, files=files))]) == 1
    assert naming in capsys.readouterr().out


def test_missing_file_is_named_beside_those_that_are_there(load):
    with pytest.raises(ServingError, match=r"no model\.pt; it holds best\.pt"):
        load({"best.pt": b""}, *CONFIG)


def test_exported_program_is_served_under_the_other_name(load):
    model = load({"model.pt": exported(Affine().eval(), torch.ones(2, 1))["model.pt2"]})
    assert model.names("input") == ["x"]


def test_check_runs_a_models_code_only_when_asked(tmp_path, capsys):
    runtime = 'backend: "pytorch" runtime: "model.py"'
    write_model(tmp_path, "code", runtime, *CONFIG[1:], files={"model.py": "import nosuchmodule"})
    write_model(tmp_path, "names", *CONFIG, takes("y", "FP32", [1]), files=scripted(Affine()))
    write_model(tmp_path, "bare", files=exported(Affine().eval(), torch.ones(2, 1)))
    assert main(["check", str(tmp_path)]) == 0
    assert main(["check", "--open-models", "--print-config", str(tmp_path)]) == 1
    report = capsys.readouterr().out
    for words in ("nosuchmodule", "'y' is no argument", "max_batch_size: 8"):
        assert words in report


def test_doctor_notices_a_torch_that_cannot_use_the_gpu():
    assert "CPU build" in next(conflicts({"torch": "2.13.0+cpu"}, 13))
    assert not list(conflicts({"torch": "2.13.0+cpu"}, 0))
