"""BYTES tensors in the raw layout, which is read and written in slices."""

import random

import numpy as np
import pytest

from tritoncore import ServingError
from tritoncore.tensors import from_raw, size_in_bytes, size_in_memory, to_raw


@pytest.mark.parametrize("rows", [0, 1, 1024, 1025, 20_000])
def test_any_number_of_strings_comes_back(rows):
    chance = random.Random(rows)
    items = [chance.randbytes(chance.randrange(9)) for _ in range(2 * rows)]
    array = np.array(items, object).reshape(2, rows).T
    raw = to_raw(array)
    assert raw == b"".join(len(item).to_bytes(4, "little") + item for item in array.flat)
    assert from_raw("x", "BYTES", [rows, 2], raw).tolist() == array.tolist()
    assert size_in_memory(array) == pytest.approx(size_in_bytes(array) + 52 * array.size, rel=0.01)


@pytest.mark.parametrize("stray", ["text", None])
def test_an_element_that_is_not_bytes_is_an_error(stray):
    with pytest.raises(ServingError, match="not bytes"):
        to_raw(np.array([b""] * 5000 + [stray], object))
