"""Writes model repositories."""

from pathlib import Path


def tensor(kind, name, datatype, dims, extra=""):
    datatype = "STRING" if datatype == "BYTES" else datatype
    return f'{kind} {{ name: "{name}" data_type: TYPE_{datatype} dims: {list(dims)} {extra} }}'


def takes(name, datatype, dims, extra=""):
    return tensor("input", name, datatype, dims, extra)


def gives(name, datatype, dims, extra=""):
    return tensor("output", name, datatype, dims, extra)


def parameter(key, value):
    return f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}'


def write_model(repository, name, *config, files=None, versions=(1,)):
    """Each `config` item is a line of config.pbtxt; `files` go into every version's folder."""
    folder = Path(repository) / name
    folder.mkdir(parents=True, exist_ok=True)
    for version in versions:
        (folder / str(version)).mkdir(exist_ok=True)
        for path, content in (files or {}).items():
            target = folder / str(version) / path
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content.encode() if isinstance(content, str) else content)
    if config:
        (folder / "config.pbtxt").write_text("\n".join(config) + "\n")
    return folder
