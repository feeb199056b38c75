"""Linear layers on oneDNN's kernels. On AMD's CPUs torch's own FP32 products are half as fast."""

import platform
from typing import Any

import torch


def use_onednn(network: torch.nn.Module) -> None:
    """Changes the layers in place. It leaves alone what is not FP32 on an x86 CPU."""
    if platform.machine() != "x86_64" or not torch.backends.mkldnn.is_available():
        return
    for layer in network.modules():
        if type(layer) is torch.nn.Linear and layer.weight.type() == "torch.FloatTensor":
            _repack(layer)


def rounded(rows: int) -> int:
    """oneDNN compiles and keeps kernels for each number of rows that it meets, so it meets few."""
    step = 1 if rows <= 8 else max(8, 1 << rows.bit_length() >> 5)
    return -(-rows // step) * step


def _repack(layer: Any) -> None:
    packed, bias = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach()), layer.bias
    multiply = torch.ops.mkldnn._linear_pointwise.default

    def forward(given: torch.Tensor) -> Any:
        count = given.numel() // given.shape[-1]
        if not (spare := rounded(count) - count):
            return multiply(given, packed, bias, "none", [], "")
        rows = torch.nn.functional.pad(given.flatten(0, -2), (0, 0, 0, spare))
        return multiply(rows, packed, bias, "none", [], "")[:count].view(*given.shape[:-1], -1)

    layer.forward = forward
    # Models read a weight's type and shape. One that computed with it would fail, and not mislead.
    layer.weight = torch.nn.Parameter(torch.tensor(torch.nan).expand(layer.weight.shape), False)
