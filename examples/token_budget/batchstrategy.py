"""Caps the tokens in a batch, which bound a transformer's memory better than its rows do.

Put this file beside the `config.pbtxt` of a model that has `dynamic_batching`. A request that is
over the cap by itself still runs, alone.
"""

import math
from collections.abc import Sequence

from tritoncore.backend import BatchRule, ModelContext, Request, hookimpl

API_VERSION = 1


@hookimpl
def tritoncore_batch_rule(model: ModelContext) -> BatchRule:
    limit = int(model.parameters.get("max_batch_tokens", "512"))
    name = model.parameters.get("token_input", "input_ids")
    if name not in {tensor.name for tensor in model.config.input}:
        raise ValueError(f"the model has no input '{name}'; set the parameter token_input")

    def tokens(request: Request) -> int:
        return math.prod(request.inputs[name].shape)

    def fits(batch: Sequence[Request], candidate: Request) -> bool:
        return sum(map(tokens, batch)) + tokens(candidate) <= limit

    return fits
