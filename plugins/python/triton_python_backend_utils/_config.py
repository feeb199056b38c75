"""Look-ups in a model's config, and the object that `auto_complete_config` fills in."""

from __future__ import annotations

import json
import operator
from collections.abc import Mapping
from typing import Any

from ._datatypes import NAMES


def _named(entries: list[dict[str, Any]], name: str) -> dict[str, Any] | None:
    return next((entry for entry in entries if entry["name"] == name), None)


def get_input_config_by_name(model_config: Mapping[str, Any], name: str) -> dict[str, Any] | None:
    return _named(model_config.get("input", []), name)


def get_output_config_by_name(model_config: Mapping[str, Any], name: str) -> dict[str, Any] | None:
    return _named(model_config.get("output", []), name)


def using_decoupled_model_transaction_policy(model_config: Mapping[str, Any]) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


class ModelConfig:
    """Adds to what config.pbtxt says. Contradicting it raises `ValueError`."""

    def __init__(self, model_config: str) -> None:
        self._model_config: dict[str, Any] = json.loads(model_config)

    def as_dict(self) -> dict[str, Any]:
        return self._model_config

    def __str__(self) -> str:
        return json.dumps(self._model_config)

    def set_max_batch_size(self, max_batch_size: int) -> None:
        configured = self._model_config.get("max_batch_size", 0)
        if configured > max_batch_size:
            raise ValueError(
                f"the config has max_batch_size {configured}, but auto_complete_config says that "
                f"the model takes at most {max_batch_size}"
            )
        self._model_config["max_batch_size"] = operator.index(max_batch_size)

    def set_dynamic_batching(self) -> None:
        for scheduler in ("sequence_batching", "ensemble_scheduling"):
            if scheduler in self._model_config:
                raise ValueError(f"dynamic_batching cannot be added to a config with {scheduler}")
        self._model_config.setdefault("dynamic_batching", {})

    def set_model_transaction_policy(self, transaction_policy_dict: Mapping[str, bool]) -> None:
        if set(transaction_policy_dict) - {"decoupled"}:
            raise ValueError("a transaction policy has only the property 'decoupled'")
        if "decoupled" not in transaction_policy_dict:
            return
        wanted = bool(transaction_policy_dict["decoupled"])
        policy = self._model_config.setdefault("model_transaction_policy", {})
        if policy.setdefault("decoupled", wanted) != wanted:
            raise ValueError(
                f"auto_complete_config sets decoupled to {wanted}, but the config says otherwise"
            )

    def add_input(self, input: Mapping[str, Any]) -> None:
        self._add("input", input, optional=("optional",))

    def add_output(self, output: Mapping[str, Any]) -> None:
        self._add("output", output, optional=())

    def _add(self, kind: str, given: Mapping[str, Any], optional: tuple[str, ...]) -> None:
        required = ("name", "data_type", "dims")
        for key in required:
            if key not in given:
                raise ValueError(f"the {kind} {dict(given)} lacks '{key}'")
        name = given["name"]
        for key in given:
            if key not in required + optional:
                allowed = ", ".join(required + optional)
                raise ValueError(f"{kind} '{name}' has the property '{key}'; use only {allowed}")
        if given["data_type"] not in NAMES.values():
            raise ValueError(f"{kind} '{name}' has the unknown data_type {given['data_type']!r}")
        wanted = {**given, "dims": [operator.index(size) for size in given["dims"]]}
        entries = self._model_config.setdefault(kind, [])
        entry = _named(entries, name)
        if entry is None:
            entries.append(wanted)
            return
        for key, value in wanted.items():
            if entry.get(key) not in (None, "TYPE_INVALID", [], False, value):
                raise ValueError(
                    f"{kind} '{name}' has {key} {entry[key]} in the config, but {value} in "
                    "auto_complete_config"
                )
        entry.update(wanted)
