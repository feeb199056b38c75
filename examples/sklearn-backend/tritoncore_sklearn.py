"""Serves scikit-learn estimators that were saved with skops, which needs no pickle."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import skops.io

from tritoncore import backend as api

API_VERSION = 1
FILE_SUFFIXES = (".skops",)
METHODS = ("predict", "predict_proba", "decision_function", "transform")
CONFIG_TYPES = {dtype: number for number, dtype in api.CONFIG_DTYPES.items()}


class Estimator:
    """Takes the input `X`, and has one output for each of the estimator's METHODS."""

    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator

    def call(self, method: str, features: api.Tensor) -> api.Array:
        result = getattr(self.estimator, method)(features)
        result = result.toarray() if hasattr(result, "toarray") else np.asarray(result)
        if result.dtype.kind in "OU":  # Class names.
            result = np.char.encode(result.astype(str)).astype(object)
        table: api.Array = result.reshape(len(result), -1)
        return table

    def execute(self, requests: api.Batch) -> None:
        wanted = requests.output_names()
        requests.run(lambda inputs: {name: self.call(name, inputs["X"]) for name in wanted})


@api.hookimpl
@contextmanager
def tritoncore_backend(backend: api.BackendContext) -> Iterator[api.Backend]:
    yield api.Backend(default_model_filename="model.skops")


@api.hookimpl
@contextmanager
def tritoncore_model(model: api.ModelContext) -> Iterator[Estimator]:
    # skops refuses a file that needs types beyond those that it, or the config, trusts.
    trusted = model.parameters.get("trusted_types", "").split()
    file = model.directory / model.config.default_model_filename
    served = Estimator(skops.io.load(file, trusted=trusted))

    def spec(name: str, array: api.Array) -> api.TensorSpec:
        return api.TensorSpec(name, CONFIG_TYPES[array.dtype], (-1, array.shape[1]))

    trial = np.ones((1, served.estimator.n_features_in_), np.float32)
    methods = [name for name in METHODS if hasattr(served.estimator, name)]
    api.complete_config(
        model.config,
        inputs=[spec("X", trial)],
        outputs=[spec(name, served.call(name, trial)) for name in methods],
        can_batch=True,
        default_max_batch_size=model.default_max_batch_size,
        auto_complete=model.auto_complete,
    )
    yield served


@api.hookimpl
@contextmanager
def tritoncore_instance(instance: api.InstanceContext) -> Iterator[Estimator]:
    yield instance.model.state  # Predicting changes nothing, so instances share the estimator.
