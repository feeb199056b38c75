"""The forms of the routes' answers, for /openapi.json. Tests hold real answers to them."""

from typing import Any, Literal, NotRequired, TypedDict


class ServerMetadata(TypedDict):
    name: str
    version: str
    extensions: list[str]


class TensorMetadata(TypedDict):
    name: str
    datatype: str
    shape: list[int]


class ModelMetadata(TypedDict):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class OutputTensor(TensorMetadata):
    data: NotRequired[list[Any]]
    parameters: NotRequired[dict[str, Any]]


class InferAnswer(TypedDict):
    model_name: str
    model_version: str
    id: NotRequired[str]
    parameters: NotRequired[dict[str, Any]]
    outputs: list[OutputTensor]


class GenerateAnswer(TypedDict):
    """It also has a field for each of the model's outputs."""

    model_name: str
    model_version: str


class IndexEntry(TypedDict):
    name: str
    version: NotRequired[str]
    state: NotRequired[Literal["READY", "LOADING", "UNLOADING", "UNAVAILABLE"]]
    reason: NotRequired[str]


class Duration(TypedDict):
    count: int
    ns: int


class ModelStatistics(TypedDict):
    name: str
    version: str
    last_inference: int
    inference_count: int
    execution_count: int
    inference_stats: dict[str, Duration]
    batch_stats: list[dict[str, Duration | int]]


class Statistics(TypedDict):
    model_stats: list[ModelStatistics]
