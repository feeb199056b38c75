"""The `tritoncore.*` parameters of this backend's models."""

import json
from dataclasses import dataclass, field
from typing import Annotated

from tritoncore.backend import Option
from tritoncore_transformers.signatures import SIGNATURES

_DTYPES = ("float32", "float16", "bfloat16")


def _one_of(*choices: str) -> Option:
    return Option(f"one of {', '.join(choices)}", str.lower, choices.__contains__)


def _are_prompts(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(text, str) for text in value.values())


_PROMPTS = Option('JSON such as {"query": "query: "}', json.loads, _are_prompts)


@dataclass(frozen=True, kw_only=True)
class Options:
    """What is empty or 0 comes from the model's files, or from the device."""

    task: Annotated[str, _one_of(*SIGNATURES)] = ""
    dtype: Annotated[str, _one_of(*_DTYPES)] = ""
    max_length: Annotated[int, Option.whole_number(8)] = 0
    batch_tokens: Annotated[int, Option.whole_number(16)] = 0
    prompts: Annotated[dict[str, str], _PROMPTS] = field(default_factory=dict)
    default_prompt: Annotated[str, Option("the name of a prompt", str)] = ""
    cache_bytes: Annotated[int, Option.whole_number(1)] = 0
    max_audio_secs: Annotated[float, Option.seconds()] = 3600
