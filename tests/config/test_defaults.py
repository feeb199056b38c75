import json

import pytest

from tritoncore.config import (
    ConfigError,
    apply_defaults,
    config_to_dict,
    parse_config_json,
    resolve_backend,
)

ONNX = ("onnxruntime", "onnxruntime_onnx", "model.onnx")


@pytest.mark.parametrize(
    ("text", "files", "expected"),
    [
        ("", ["model.onnx"], ONNX),
        ("", ["model.py", "model.onnx"], ONNX),
        ("", ["model.onnx", "model.plan"], ("tensorrt", "tensorrt_plan", "model.plan")),
        ("", ["model.py"], ("python", "", "model.py")),
        ("", ["model.pt"], ("pytorch", "pytorch_libtorch", "model.pt")),
        ("", ["model.pt2"], ("pytorch", "torch_export", "model.pt2")),
        ('platform: "torch_aoti"', [], ("pytorch", "torch_aoti", "model.pt2")),
        ('backend: "pytorch" runtime: "model.py"', ["model.pt"], ("pytorch", "", "")),
        ('backend: "onnxruntime"', [], ONNX),
        ('platform: "onnxruntime_onnx"', ["model.plan"], ONNX),
        ('backend: "python"', ["model.onnx"], ("python", "", "model.py")),
        ('default_model_filename: "a.onnx"', [], (*ONNX[:2], "a.onnx")),
        ('backend: "mine"', ["model.onnx"], ("mine", "", "")),
        ('name: "m.mine"', [], ("mine", "", "model.mine")),
        ('name: "m.mine"', ["model.onnx"], ONNX),
        ("ensemble_scheduling {}", ["model.py"], ("", "ensemble", "")),
    ],
)
def test_backend_is_resolved(parse, text, files, expected):
    config = parse(text)
    for _ in range(2):
        resolve_backend(config, files)
        assert (config.backend, config.platform, config.default_model_filename) == expected


@pytest.mark.parametrize(
    ("text", "files", "advice"),
    [
        ("", [], "the version folder holds nothing"),
        ('name: "resnet-1.5"', ["resnet.onnx"], "rename resnet.onnx to model.onnx"),
        ('platform: "python"', ["model.py"], 'write backend: "python"'),
        ('platform: "onnxruntime_onx"', [], "did you mean 'onnxruntime_onnx'"),
    ],
)
def test_unknown_backend_is_explained(parse, text, files, advice):
    with pytest.raises(ConfigError, match=advice):
        resolve_backend(parse(text), files)


def test_name_must_be_the_folders(parse):
    with pytest.raises(ConfigError, match="names the model 'a', but its folder is 'b'"):
        apply_defaults(parse('name: "a"'), "b")


def test_sequence_defaults_are_applied_once(parse):
    config = parse("max_batch_size: 4 sequence_batching { oldest {} }")
    apply_defaults(config, "m")
    apply_defaults(config, "m")
    assert config.sequence_batching.max_sequence_idle_microseconds == 1_000_000
    assert config.sequence_batching.oldest.preferred_batch_size == [4]


def test_json_form_is_tritons(parse):
    config = parse("""
        max_batch_size: 4
        output { name: "o" data_type: TYPE_FP32 dims: [ 1 ] reshape { shape: [] } }
        dynamic_batching { priority_queue_policy { key: 1 value { max_queue_size: 5 } } }
        parameters { key: "a" value { string_value: "b" } }
    """)
    apply_defaults(config, "m")
    assert config_to_dict(config) == {
        "name": "m",
        "platform": "",
        "backend": "",
        "runtime": "",
        "version_policy": {"latest": {"num_versions": 1}},
        "max_batch_size": 4,
        "input": [],
        "output": [
            {
                "name": "o",
                "data_type": "TYPE_FP32",
                "dims": [1],
                "reshape": {"shape": []},
                "label_filename": "",
                "is_shape_tensor": False,
                "is_non_linear_format_io": False,
            }
        ],
        "batch_input": [],
        "batch_output": [],
        "optimization": {
            "priority": "PRIORITY_DEFAULT",
            "input_pinned_memory": {"enable": True},
            "output_pinned_memory": {"enable": True},
            "gather_kernel_buffer_threshold": 0,
            "eager_batching": False,
        },
        "dynamic_batching": {
            "preferred_batch_size": [4],
            "max_queue_delay_microseconds": 0,
            "preserve_ordering": False,
            "priority_levels": 0,
            "default_priority_level": 0,
            "priority_queue_policy": {
                "1": {
                    "timeout_action": "REJECT",
                    "default_timeout_microseconds": 0,
                    "allow_timeout_override": False,
                    "max_queue_size": 5,
                }
            },
        },
        "instance_group": [],
        "default_model_filename": "",
        "cc_model_filenames": {},
        "metric_tags": {},
        "parameters": {"a": {"string_value": "b"}},
        "model_warmup": [],
    }
    assert parse_config_json(json.dumps(config_to_dict(config))) == config


def test_floats_are_shown_as_written(parse):
    config = parse("""sequence_batching {
        direct { minimum_slot_utilization: 0.1 }
        control_input { control { fp32_false_true: [ 0, 1 ] } }
    }""")
    text = json.dumps(config_to_dict(config))
    assert '"minimum_slot_utilization": 0.1}' in text
    assert '"fp32_false_true": [0, 1]' in text
    config.max_batch_size = 0  # The JSON form always has it.
    assert parse_config_json(text) == config


def test_json_enums_may_be_in_any_case(parse):
    fields = {
        "instanceGroup": [{"kind": "kind_cpu", "name": "kind_cpu"}],
        "model_warmup": [{"inputs": {"data_type": {"data_type": "Type_Int8"}}}],
    }
    assert parse_config_json(json.dumps(fields)) == parse(
        'instance_group { kind: KIND_CPU name: "kind_cpu" } '
        'model_warmup { inputs { key: "data_type" value { data_type: TYPE_INT8 } } }'
    )


def test_json_may_use_protobufs_own_spelling():
    config = parse_config_json('{"maxBatchSize": "4", "input": [{"dims": ["-1"]}]}')
    assert (config.max_batch_size, config.input[0].dims) == (4, [-1])


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("{", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[]", "not a JSON object"),
        ('{"nmae": "m"}', 'no field named "nmae"'),
        ('{"max_batch_size": 1.5}', "max_batch_size"),
        ('{"input": [7]}', "does not fit the schema"),
        ('{"name": "\\ud800"}', "does not fit the schema"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_json_is_refused(text, reason):
    with pytest.raises(ConfigError, match=reason):
        parse_config_json(text)
