"""Finds a model's file, and tells its format by its content. Nothing here imports torch."""

import zipfile
from enum import Enum
from pathlib import Path

from tritoncore.backend import ModelContext
from tritoncore_pytorch.options import invalid

CODE_FILE = "model.py"
_USUAL_NAMES = ("model.pt", "model.pt2", "model.safetensors")
_USE_CODE = (
    f"put a {CODE_FILE} beside it that defines the nn.Module, with no arguments to its "
    f'constructor, and write runtime: "{CODE_FILE}" in the config; or export the model with '
    "torch.export.save"
)
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")


class Format(Enum):
    TORCHSCRIPT = "TorchScript"
    EXPORTED = "an exported program"
    AOTI = "an AOTInductor package"
    CODE = "an nn.Module"
    STATE_DICT = "a state dict"
    SAFETENSORS = "a safetensors file"
    PICKLED_MODULE = "a pickled module"


def locate(model: ModelContext, chosen: Path | None = None) -> tuple[Path, Format]:
    """What to serve. `chosen` is an instance's file, which may be for its kind of GPU."""
    config, folder = model.config, model.directory
    named = config.default_model_filename
    names = [named] if named else []
    if named in ("", *_USUAL_NAMES):
        names += _USUAL_NAMES
        if config.runtime == CODE_FILE:
            names.insert(0, CODE_FILE)
    if chosen and chosen.name in config.cc_model_filenames.values():
        names = [str(chosen.relative_to(folder))]
    elif not chosen:
        names += config.cc_model_filenames.values()
    path = next((folder / name for name in names if (folder / name).is_file()), None)
    if path is None:
        held = ", ".join(sorted(each.name for each in folder.iterdir())[:10]) or "nothing"
        raise invalid(
            f"version {folder.name} has no {names[0]}; it holds {held}. "
            "Add or rename the file, or name it in default_model_filename"
        )
    found = Format.CODE if path.suffix == ".py" else format_of(path)
    if found is Format.PICKLED_MODULE:
        raise pickled_module(path)
    if found in (Format.STATE_DICT, Format.SAFETENSORS):
        raise invalid(f"{path.name} is {found.value}, which has weights but no code; {_USE_CODE}")
    return path, found


def weights_beside(code: Path) -> tuple[Path, Format] | None:
    for suffix in (".safetensors", ".pt", ".pth"):
        if (path := code.with_suffix(suffix)).is_file():
            found = format_of(path)
            if found is Format.PICKLED_MODULE:
                raise pickled_module(path)
            if found not in (Format.STATE_DICT, Format.SAFETENSORS):
                raise invalid(
                    f"{path.name} is {found.value}, not weights for {code.name}; remove either"
                )
            return path, found
    return None


def pickled_module(path: Path) -> Exception:
    return invalid(
        f"{path.name} is a pickled module, as torch.save(model) writes, and loading one can run "
        f"any code. Save model.state_dict() in its place, {_USE_CODE}"
    )


def format_of(path: Path) -> Format:
    with path.open("rb") as file:
        start = file.read(1 << 16)
    if start[8:9] == b"{" and int.from_bytes(start[:8], "little") < path.stat().st_size:
        return Format.SAFETENSORS
    if start.startswith(b"\x80") and _LEGACY_MAGIC in start[:32]:
        return _kind_of_pickle(start)
    if start.startswith(b"version https://git-lfs"):
        raise invalid(f"{path.name} is a Git LFS pointer, not a model; run: git lfs pull")
    try:
        with zipfile.ZipFile(path) as archive:
            return _kind_of_archive(path, archive)
    except zipfile.BadZipFile:
        problem = "is cut short" if start.startswith(b"PK") else "was not saved by PyTorch"
        raise invalid(f"{path.name} {problem if start else 'is empty'}") from None


def _kind_of_archive(path: Path, archive: zipfile.ZipFile) -> Format:
    # Everything lies in one folder, which is named after the file as it was first saved.
    members = {name.partition("/")[2]: name for name in archive.namelist()}
    if any("data/aotinductor/" in name for name in archive.namelist()):
        return Format.AOTI
    if "models/model.json" in members:
        return Format.EXPORTED
    if "constants.pkl" in members:
        return Format.TORCHSCRIPT
    if "data.pkl" in members:
        with archive.open(members["data.pkl"]) as pickled:
            return _kind_of_pickle(pickled.read(1 << 16))
    if "serialized_exported_program.json" in archive.namelist():
        raise invalid(f"{path.name} was exported by torch 2.7 or older; export it again")
    if "MAR-INF/MANIFEST.json" in archive.namelist():
        raise invalid(f"{path.name} is a TorchServe archive; unzip it, and serve what it holds")
    raise invalid(f"{path.name} is a zip archive, but not one that PyTorch saved")


def _kind_of_pickle(start: bytes) -> Format:
    return Format.PICKLED_MODULE if b"_forward_hooks" in start else Format.STATE_DICT
