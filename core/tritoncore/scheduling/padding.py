"""`tritoncore.pad`: gives a batch's requests one length, and their answers their own again."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from tritoncore.config.options import ModelOptions
from tritoncore.config.schema import ModelConfig
from tritoncore.config.tensors import model_dims, pad_value
from tritoncore.errors import ServingError
from tritoncore.scheduling.job import Job
from tritoncore.tensors import Tensor, on_host


class Padding:
    def __init__(self, config: ModelConfig, options: ModelOptions) -> None:
        self._inputs = {
            each.name: (1 + model_dims(each).index(-1), pad_value(each, options.pad[each.name]))
            for each in config.input
            if each.name in options.pad
        }
        self._outputs = {
            each.name: (
                1 + model_dims(each).index(-1),
                options.cut_back[each.name] or next(iter(options.pad)),
            )
            for each in config.output
            if each.name in options.cut_back
        }

    def apply(self, jobs: Sequence[Job]) -> None:
        """A request that runs again is padded afresh, from what its caller sent."""
        for job in jobs:
            job.unpadded = job.unpadded or job.inputs
            job.inputs, job.cut_back = dict(job.unpadded), None
        spans: dict[Job, dict[str, tuple[int, int]]] = {}
        for name, (axis, value) in self._inputs.items():
            if name not in jobs[0].inputs:
                continue
            longest = max(job.inputs[name].shape[axis] for job in jobs)
            for job in jobs:
                shape = job.inputs[name].shape
                if shape[axis] < longest:
                    filler = np.full(
                        (*shape[:axis], longest - shape[axis], *shape[axis + 1 :]), value
                    )
                    job.inputs[name] = np.concatenate([on_host(job.inputs[name]), filler], axis)
                    spans.setdefault(job, {})[name] = shape[axis], longest
        for job, lengths in spans.items():
            job.cut_back = partial(self._cut_back, lengths)

    def _cut_back(
        self, lengths: dict[str, tuple[int, int]], outputs: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        outputs = dict(outputs)
        for name, (axis, source) in self._outputs.items():
            if name in outputs and source in lengths:
                own, padded = lengths[source]
                array = on_host(outputs[name])
                if array.shape[axis : axis + 1] != (padded,):
                    raise ServingError(
                        f"tritoncore.cut_back names the output '{name}', but its shape "
                        f"{list(array.shape)} does not follow '{source}', padded to {padded}"
                    )
                outputs[name] = array[(slice(None),) * axis + (slice(own),)]
        return outputs
