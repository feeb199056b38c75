"""The loads of the comparison with Triton, their goals, and the models that they need."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from benchmarks.repository import (
    BATCHING,
    DECOUPLED,
    add_model,
    add_onnx_model,
    add_python_model,
    parameter,
    tensors,
)

PROTOCOL_NAMES = {"http": "HTTP", "json": "HTTP JSON", "grpc": "gRPC", "stream": "gRPC stream"}


@dataclass(frozen=True, eq=False)
class Workload:
    title: str
    model: str
    concurrency: int
    goals: Mapping[str, float]
    """By protocol, the ratio to Triton's throughput that the project aims for."""
    encoding: str = ""
    """One of the varied client's protocols, to use in place of the plain one."""


@dataclass(frozen=True)
class Suite:
    name: str
    title: str
    rounds: int
    seconds: float
    workloads: Mapping[str, Workload]

    def cases(
        self, names: Collection[str], protocols: Collection[str]
    ) -> list[tuple[Workload, str]]:
        return [
            (workload, protocol)
            for name, workload in self.workloads.items()
            if name in names or self.name in names
            for protocol in workload.goals
            if protocol in protocols
        ]


VARIED = Suite(
    "varied",
    "Varied requests",
    rounds=11,
    seconds=1.5,
    workloads={
        "busy": Workload("64 in flight", "small", 64, {"http": 1.5, "json": 1.3, "grpc": 2.1}),
        "lone": Workload("One at a time", "small", 1, {"http": 1.15, "json": 1.1, "grpc": 1.2}),
        "hosted": Workload("64 in flight, ONNX", "onnx", 64, {"http": 1.3, "grpc": 1.3}),
        "proxied": Workload(
            "64 in flight, Huffman coding and tokens", "small", 64, {"grpc": 1.5}, "proxied"
        ),
    },
)
_BINARY = {"http": 1.1, "grpc": 1.1}
_ALL = {"http": 1.1, "json": 1.0, "grpc": 1.1}
REPEATED = Suite(
    "perf_analyzer",
    "One request repeated by perf_analyzer",
    rounds=5,
    seconds=1,
    workloads={
        "python": Workload("16 floats, Python, concurrency 32", "small", 32, _ALL),
        "single": Workload("16 floats, Python, concurrency 1", "small", 1, _ALL),
        "onnx": Workload("16 floats, ONNX, concurrency 32", "onnx", 32, _BINARY),
        "image": Workload("600 kB in and out, concurrency 4", "image", 4, _BINARY),
        "ensemble": Workload("3 steps, ensemble, concurrency 32", "ensemble", 32, _BINARY),
        "bls": Workload("3 steps, BLS, concurrency 32", "bls", 32, _BINARY),
        "decoupled": Workload("64 responses, concurrency 4", "decoupled", 4, {"stream": 1.1}),
    },
)
SUITES = (VARIED, REPEATED)


def write_models(repository: Path, wanted: set[str], *, wrap_onnx: bool) -> None:
    if "small" in wanted:
        add_python_model(repository, "small", "identity", BATCHING, tensors())
    if "onnx" in wanted:
        add_onnx_model(repository, "onnx", wrap=wrap_onnx)
    if "image" in wanted:
        add_python_model(repository, "image", "identity", tensors("3, 224, 224"))
    if wanted & {"ensemble", "bls"}:
        steps = []
        for index, (source, target) in enumerate(pairwise("xaby"), start=1):
            add_python_model(repository, f"step{index}", "identity", BATCHING, tensors())
            steps.append(
                f'step {{ model_name: "step{index}" model_version: -1 '
                f'input_map {{ key: "x" value: "{source}" }} '
                f'output_map {{ key: "y" value: "{target}" }} }}'
            )
        ensemble = (
            f'platform: "ensemble" max_batch_size: 32 ensemble_scheduling {{ {" ".join(steps)} }}'
        )
        add_model(repository, "ensemble", ensemble, tensors())
        add_python_model(repository, "bls", "chain", BATCHING, tensors())
    if "decoupled" in wanted:
        sizes = parameter("responses", 64), parameter("floats", 16)
        add_python_model(repository, "decoupled", "stream", DECOUPLED, tensors(), *sizes)
