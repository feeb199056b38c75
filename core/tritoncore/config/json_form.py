"""A config as JSON, the form that HTTP clients and Python models see."""

import json
from typing import Any

import numpy as np
from google.protobuf import json_format
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import Message

from tritoncore.config.problems import config_error
from tritoncore.config.schema import ModelConfig
from tritoncore.config.source import shorten


def parse_config_json(text: str) -> ModelConfig:
    fix = "send a JSON object with the fields of config.pbtxt"
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise config_error((), f"the config is not valid JSON: {error}", fix) from None
    if not isinstance(fields, dict):
        raise config_error((), "the config is not a JSON object", fix)
    try:
        return json_format.ParseDict(_upper_enums(fields, ModelConfig.DESCRIPTOR), ModelConfig())
    except Exception as error:  # Odd values escape protobuf as several built-in exceptions.
        reason = shorten(str(error).partition("\n")[0]).rstrip(".")
        raise config_error((), f"the config does not fit the schema: {reason}", fix) from None


def _upper_enums(given: Any, descriptor: Descriptor) -> Any:
    """Triton reads an enum's values in any case. Whatever does not fit is left to protobuf."""
    if isinstance(given, list):
        return [_upper_enums(item, descriptor) for item in given]
    if not isinstance(given, dict):
        return given
    is_map = descriptor.GetOptions().map_entry
    fields = {**descriptor.fields_by_camelcase_name, **descriptor.fields_by_name}
    result = {}
    for key, value in given.items():
        field = fields.get("value" if is_map else key)
        if field and field.message_type:
            value = _upper_enums(value, field.message_type)
        elif field and field.enum_type and isinstance(value, str):
            value = value.upper()
        result[key] = value
    return result


def config_to_dict(config: ModelConfig) -> dict[str, Any]:
    """Triton's JSON form. Unlike protobuf's, it has every default, and no number in quotes."""
    return _message(config)


def _message(message: Message) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        is_optional = field.has_presence and field.name != "max_batch_size"
        if is_optional and not message.HasField(field.name):
            continue
        value = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            entry = field.message_type.fields_by_name["value"]
            result[field.name] = {str(key): _value(entry, value[key]) for key in sorted(value)}
        elif field.is_repeated:
            result[field.name] = [_value(field, item) for item in value]
        else:
            result[field.name] = _value(field, value)
    return result


def _value(field: Any, value: Any) -> Any:
    if field.message_type:
        return _message(value)
    if field.enum_type and value in field.enum_type.values_by_number:
        return field.enum_type.values_by_number[value].name
    if field.type == FieldDescriptor.TYPE_FLOAT:
        value = float(str(np.float32(value)))  # 0.1 as written, not 0.10000000149.
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return value
