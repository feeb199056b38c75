"""The classification extension: an output's highest scores, as "score:index[:label]" strings."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tritoncore.errors import invalid
from tritoncore.tensors import Array
from tritoncore_frontends.common.parameters import brief


def class_count(name: str, parameters: Mapping[str, Any]) -> int:
    """How many classes the parameters of the requested output `name` ask for; 0 for the tensor."""
    count = parameters.get("classification", 0)
    if type(count) is not int or count < 0:
        raise invalid(
            f"output '{name}': 'classification' must be a whole number, 0 or more, "
            f"not {brief(count)}"
        )
    if count and "shared_memory_region" in parameters:
        raise invalid(f"output '{name}' cannot use both classification and shared memory")
    return count


def classify(name: str, scores: Array, count: int, labels: Sequence[str], batched: bool) -> Array:
    """The top `count` classes as a BYTES tensor, for each row if the model takes batches."""
    if scores.dtype.hasobject:
        raise invalid(f"output '{name}' holds BYTES, and classification needs numbers")
    batched = batched and scores.ndim > 0
    batch_shape = scores.shape[:1] if batched else ()
    rows = scores.reshape(math.prod(batch_shape), math.prod(scores.shape[len(batch_shape) :]))
    if rows.dtype.kind == "b":
        rows = rows.astype(np.uint8)
    whole = rows.dtype.kind in "iu"
    if not whole:
        rows = rows.astype(np.float64)
    # Inverting the bits reverses the order of integers without overflowing. NaN sorts last.
    order = np.argsort(~rows if whole else -rows, axis=1, kind="stable")[:, :count]
    top = np.take_along_axis(rows, order, axis=1)

    classes = []
    for score, index in zip(top.ravel().tolist(), order.ravel().tolist(), strict=True):
        text = f"{score}:{index}" if whole else f"{score:f}:{index}"
        if index < len(labels) and labels[index]:
            text = f"{text}:{labels[index]}"
        classes.append(text.encode(errors="replace"))
    return np.array(classes, object).reshape(*batch_shape, order.shape[1])
