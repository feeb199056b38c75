"""Loads a model's parts onto its instance's device."""

from contextlib import ExitStack
from typing import Any

import torch
import transformers

from tritoncore.backend import Code, InstanceContext, ServingError
from tritoncore_transformers.model import HubModel
from tritoncore_transformers.options import Options
from tritoncore_transformers.runtime.linear import use_onednn


class Loader(ExitStack):
    """What an instance enters here is left when the instance closes."""

    def __init__(self, context: InstanceContext) -> None:
        super().__init__()
        self.context = context
        self.model: HubModel = context.model.state
        self.options: Options = self.model.options
        self.on_gpu = context.kind == "GPU"
        self.device = torch.device(f"cuda:{context.device_id}" if self.on_gpu else "cpu")
        if self.on_gpu:
            if not torch.cuda.is_available():
                raise ServingError(f"torch {torch.__version__} cannot use a GPU", Code.UNSUPPORTED)
            torch.cuda.set_device(self.device)
        torch.set_num_threads(context.threads)
        transformers.logging.disable_progress_bar()

    @property
    def weight_options(self) -> dict[str, Any]:
        dtype = self.options.dtype or ("auto" if self.on_gpu else "float32")
        # A loaded model must not depend on files that may change.
        return {"dtype": dtype, "disable_mmap": True}

    def part(self, kind: Any, **options: Any) -> Any:
        """`kind` is one of transformers' `Auto` classes."""
        trusts = self.model.trusts_remote_code
        return kind.from_pretrained(self.model.folder, trust_remote_code=trusts, **options)

    def network(self, kind: Any) -> Any:
        network, report = self.part(kind, output_loading_info=True, **self.weight_options)
        # Speech models have one weight that only training uses.
        if missing := sorted(k for k in report["missing_keys"] if "masked_spec_embed" not in k):
            raise ServingError(
                f"its files lack weights that the task '{self.model.task}' needs, which would be "
                f"left random: {', '.join(missing):.300}",
                Code.INVALID_ARGUMENT,
            )
        return self.prepared(network)

    def prepared(self, network: Any) -> Any:
        network.to(self.device).eval().requires_grad_(False)
        use_onednn(network)
        return network
