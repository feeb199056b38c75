"""Regenerate what lies beside each `NAME.proto` under core/ and frontends/.

    NAME.binpb      its descriptor set
    NAME_pb2.py     loads that into the private pool
    NAME_pb2.pyi    its types, for mypy and editors

One .proto imports another by its package path: "tritoncore/config/model_config.proto".
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorSet

PROJECT = Path(__file__).resolve().parent.parent
ROOTS = (PROJECT / "core", PROJECT / "frontends")


def proto_files() -> list[Path]:
    return sorted(path for root in ROOTS for path in root.rglob("*.proto"))


def compile_descriptors(proto: Path) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "descriptors")
        _protoc(proto, f"--descriptor_set_out={output}")
        return output.read_bytes()


def compile_stub(proto: Path) -> str:
    with tempfile.TemporaryDirectory() as folder:
        _protoc(proto, f"--mypy_out=quiet:{folder}")
        (stub,) = Path(folder).rglob("*.pyi")
        # Enum values are plain integers at run time, and our tables hold them as such.
        return re.sub(
            r'ValueType = (\w+\.)?NewType\("ValueType", ([\w.]+)\)',
            r"ValueType: _TypeAlias = \2",
            stub.read_text(),
        )


def loader_module(proto: Path, descriptors: bytes) -> str:
    (file,) = FileDescriptorSet.FromString(descriptors).file
    dependencies = "".join(
        f"import {name.removesuffix('.proto').replace('/', '.')}_pb2  # noqa: F401\n"
        for name in file.dependency
    )
    return (
        f'"""Generated from {proto.name} by scripts/generate_protos.py."""\n\n'
        f"{dependencies}from tritoncore.config.pool import define_messages\n\n"
        "define_messages(globals())\n"
    )


def _protoc(proto: Path, output_flag: str) -> None:
    # protoc looks for the stub generator on PATH, which lacks a venv that is not activated.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    includes = [f"-I{root}" for root in ROOTS]
    subprocess.run(
        [sys.executable, "-m", "grpc_tools.protoc", *includes, output_flag, str(proto)],
        env={**os.environ, "PATH": path},
        check=True,
    )


def main() -> None:
    for proto in proto_files():
        descriptors = compile_descriptors(proto)
        proto.with_suffix(".binpb").write_bytes(descriptors)
        proto.with_name(f"{proto.stem}_pb2.py").write_text(loader_module(proto, descriptors))
        proto.with_name(f"{proto.stem}_pb2.pyi").write_text(compile_stub(proto))
        print(proto.relative_to(PROJECT))


if __name__ == "__main__":
    main()
