"""Linear layers on oneDNN's kernels. On AMD's CPUs torch's own FP32 products are half as fast."""

import platform
from functools import cached_property

import torch


def use_onednn(network: torch.nn.Module) -> None:
    """Replaces the layers in place. It leaves alone what is not FP32 on an x86 CPU."""
    if platform.machine() != "x86_64" or not torch.backends.mkldnn.is_available():
        return
    for name in [name for name, _ in network.named_modules()]:
        layer = network.get_submodule(name)
        if type(layer) is torch.nn.Linear and layer.weight.type() == "torch.FloatTensor":
            network.set_submodule(name, _PackedLinear(layer))


def rounded(rows: int) -> int:
    """oneDNN compiles and keeps kernels for each number of rows that it meets, so it meets few."""
    step = 1 if rows <= 8 else max(8, 1 << rows.bit_length() >> 5)
    return -(-rows // step) * step


class _PackedLinear(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, layer: torch.nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.bias = layer.bias
        self._packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach())
        self._multiply = torch.ops.mkldnn._linear_pointwise.default

    @cached_property
    def weight(self) -> torch.Tensor:
        """A second copy, for the few models that use a layer's weight themselves."""
        return self._packed.to_dense()

    def forward(self, given: torch.Tensor) -> torch.Tensor:
        count = given.numel() // self.in_features
        if not (spare := rounded(count) - count):
            return self._multiply(given, self._packed, self.bias, "none", [], "")
        rows = torch.nn.functional.pad(given.flatten(0, -2), (0, 0, 0, spare))
        return self.forward(rows)[:count].view(*given.shape[:-1], -1)
