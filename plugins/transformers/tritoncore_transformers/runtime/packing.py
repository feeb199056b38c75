"""Lets a BERT-like encoder skip its padding: a batch's tokens go through its layers as one row.

Embeddings and pooling still see the padded batch, so positions and results are the model's own.
"""

from typing import Any

import torch
import transformers
from torch.nn import functional

from tritoncore_transformers.runtime.linear import rounded

_NAME = "tritoncore_packed"
LAYERS = dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert", "electra"), "encoder") | {
    "distilbert": "transformer"
}
"""The families whose layers know nothing of positions, and the module that holds those layers."""


def pack(network: Any) -> bool:
    """Changes the model in place, if it can be. Its batches must be padded on the right."""
    config = network.config
    is_plain = not (getattr(config, "is_decoder", False) or config.output_hidden_states)
    is_stock = type(network).__module__.startswith("transformers.")
    if not (config.model_type in LAYERS and is_plain and is_stock and network.device.type == "cpu"):
        return False
    transformers.AttentionInterface.register(_NAME, _attend)
    transformers.AttentionMaskInterface.register(_NAME, lambda attention_mask, **_: attention_mask)
    network.set_attn_implementation(_NAME)
    layers = getattr(network.base_model, LAYERS[config.model_type])
    run_layers = layers.forward

    def forward(hidden_states: torch.Tensor, attention_mask: torch.Tensor, **rest: Any) -> Any:
        tokens, lengths = hidden_states[attention_mask], attention_mask.sum(1).tolist()
        spare = rounded(len(tokens)) - len(tokens)
        row = functional.pad(tokens, (0, 0, 0, spare))[None]
        # The layers pass their mask on unread, so the lengths can take its place.
        result = run_layers(row, [*lengths, *[spare] * bool(spare)], **rest)
        hidden_states[attention_mask] = result.last_hidden_state[0, : len(tokens)]
        result.last_hidden_state = hidden_states
        return result

    layers.forward = forward
    return True


def _attend(
    _: object,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    lengths: list[int],
    scaling: float,
    **__: object,
) -> tuple[torch.Tensor, None]:
    texts = zip(*(each.split_with_sizes(lengths, 2) for each in (query, key, value)), strict=True)
    attended = [
        functional.scaled_dot_product_attention(q, k, v, scale=scaling) for q, k, v in texts
    ]
    return torch.cat([each.transpose(1, 2) for each in attended], 1), None
