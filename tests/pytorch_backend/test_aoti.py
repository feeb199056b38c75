"""AOTInductor packages. Compiling is slow, so one serves all the tests."""

import numpy as np
import pytest
import torch
from torch.export import Dim

from tests.pytorch_backend.saving import BATCH, export, module_of
from tests.support.repository import gives, takes
from tritoncore.errors import Code, ServingError

AOTI = 'platform: "torch_aoti"'
QUICKLY = {
    "aot_inductor.compile_wrapper_opt_level": "O0",
    "aot_inductor.precompile_headers": False,
    "cpp.vec_isa_ok": False,
}
IMAGE = np.arange(12, dtype=np.float32).reshape(1, 3, 2, 2)


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    def forward(self, image, words, *, mask):
        return {"flat": image.flatten(1) + 1, "kept": [words["ids"] * mask]}

    image = torch.ones(2, 3, 2, 2).to(memory_format=torch.channels_last)
    ids, mask = torch.ones(2, 5, dtype=torch.int64), torch.ones(2, 5, dtype=torch.int64)
    row = {0: BATCH, 1: Dim("length", max=16)}
    shapes = {"image": {0: BATCH}, "words": {"ids": row}, "mask": row}
    program = export(module_of(forward), image, {"ids": ids}, mask=mask, shapes=shapes)
    folder = tmp_path_factory.mktemp("aoti")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(folder))
        torch._inductor.aoti_compile_and_package(
            program, package_path=str(folder / "model.pt2"), inductor_configs=QUICKLY
        )
    return {"model.pt2": (folder / "model.pt2").read_bytes()}


def config(image="INPUT__0", ids="INPUT__1", mask="INPUT__2", flat="OUTPUT__0", kept="OUTPUT__1"):
    return [
        takes(mask, "INT64", [-1]),
        takes(ids, "INT64", [-1]),
        takes(image, "FP32", [3, 2, 2]),
        gives(kept, "INT64", [-1]),
        gives(flat, "FP32", [12]),
    ]


@pytest.mark.parametrize(
    "names",
    [
        "INPUT__0 INPUT__1 INPUT__2 OUTPUT__0 OUTPUT__1",
        "ARGS[0] ARGS[1][ids] KWARGS[mask] RESULT[flat] RESULT[kept][0]",
        "image__0 ids mask flat kept.0",
    ],
)
def test_names_and_every_batch_size(load, package, names):
    image, ids, mask, flat, kept = names.split()
    model = load(package, AOTI, "max_batch_size: 8", *config(*names.split()))
    for rows in (1, 2, 8):
        given = {image: IMAGE, ids: np.int64([[5, 6]]), mask: np.int64([[0, 1]])}
        answer = model({name: array.repeat(rows, 0) for name, array in given.items()})
        assert answer == {flat: [[*range(1, 13)]] * rows, kept: [[0, 6]] * rows}


@pytest.mark.parametrize(
    ("lengths", "naming"), [((17, 17), "'INPUT__1' .* at most 16"), ((3, 2), "'INPUT__2' has 2")]
)
def test_shapes_that_would_give_wrong_numbers_are_refused(load, package, lengths, naming):
    model = load(package, AOTI, "max_batch_size: 8", *config())
    ids, mask = (np.ones((1, length), np.int64) for length in lengths)
    with pytest.raises(ServingError, match=naming) as caught:
        model({"INPUT__0": IMAGE, "INPUT__1": ids, "INPUT__2": mask})
    assert caught.value.code is Code.INVALID_ARGUMENT


@pytest.mark.parametrize(
    ("old", "new", "naming"),
    [
        ("FP32 dims: [3", "FP64 dims: [3", "'INPUT__0' is TYPE_FP64 in the config"),
        ("[3, 2, 2]", "[3, 2, 4]", "'INPUT__0' has shape"),
        ("size: 8", "size: 9", "at most 8 rows"),
        ("OUTPUT__1", "OUTPUT__2", "no output 'OUTPUT__2'"),
        (takes("INPUT__2", "INT64", [-1]), "", "lacks the input 'mask'"),
    ],
)
def test_config_is_held_to_the_package(load, package, old, new, naming):
    with pytest.raises(ServingError, match=naming):
        load(package, "\n".join([AOTI, "max_batch_size: 8", *config()]).replace(old, new))


def test_format_is_told_by_content(load, package, caplog):
    files = {"model.pt": package["model.pt2"]}
    model = load(files, 'backend: "pytorch" max_batch_size: 8', *config())
    given = {"INPUT__0": IMAGE, "INPUT__1": np.int64([[4]]), "INPUT__2": np.int64([[1]])}
    assert model(given)["OUTPUT__1"] == [[4]]
    assert 'write platform: "torch_aoti"' in caplog.text
