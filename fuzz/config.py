"""Fuzz the config reader: any bytes give a config or a ConfigError, and nothing else.

python fuzz/config.py -max_total_time=60 [CORPUS_FOLDER]
"""

import json
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tritoncore.config", "google.protobuf.text_format"]):
    from google.protobuf import text_format

    from tritoncore import config as configs
    from tritoncore.config.schema import TYPE_FP32

SEEDS = [
    """name: "m" backend: "python" max_batch_size: 4  # a comment
input [ { name: "x" data_type: TYPE_FP32 dims: [ -1, 2 ] reshape { shape: [ -1, 2 ] } } ]
output { name: 'y' data_type: TYPE_FP32 dims: 1 label_filename: "l\\303\\274" }
parameters { key: "tritoncore.any_rank" value { string_value: "x" } }
instance_group [ { count: 2, kind: KIND_GPU, gpus: [ 0 ] } ]""",
    """dynamic_batching { preferred_batch_size: [ 2 ] priority_levels: 2
  priority_queue_policy { key: 1 value < timeout_action: DELAY > } }
batch_input { target_name: "n" source_input: "x" data_type: TYPE_INT32 }
model_warmup { batch_size: 1 inputs { key: "x" value { dims: [ 1 ] zero_data: true } } }""",
    """sequence_batching { direct { minimum_slot_utilization: 0.5 }
  control_input { name: "s" control { kind: CONTROL_SEQUENCE_END fp32_false_true: [ 0, 1 ] } }
  state { input_name: "x" output_name: "y" dims: -1 initial_state { dims: 1 data_file: "f" } } }""",
    """platform: "ensemble" input { name: "a" dims: 1 } output { name: "b" dims: 1 }
ensemble_scheduling { step { model_name: "s" model_version: -1
  input_map { key: "a" value: "a" } output_map { key: "b" value: "b" } } }""",
    "max_batch_size: ${rows}",
    '{"name": "m", "max_batch_size": 2, "input": [{"data_type": "TYPE_FP32", "dims": [1]}]}',
]


def exercise(config: configs.ModelConfig, source: Path | None) -> None:
    as_json = json.dumps(configs.config_to_dict(config))
    configs.apply_defaults(config, config.name)
    configs.check_ensemble(config, lambda name, version: config)
    configs.require_valid(config, source=source, complete=False)
    assert json.dumps(configs.config_to_dict(configs.parse_config_json(as_json))) == as_json
    configs.resolve_backend(config, ["model.onnx"])
    configs.complete_config(
        config,
        inputs=[configs.TensorSpec("x", TYPE_FP32, (-1, -1, 2))],
        outputs=[configs.TensorSpec("y", TYPE_FP32, None)],
        can_batch=True,
        default_max_batch_size=4,
        auto_complete=True,
    )
    configs.require_valid(config, source=source)
    text_format.MessageToString(config)


def try_one(data: bytes, path: Path) -> None:
    try:
        if data.startswith(b'{"'):
            exercise(configs.parse_config_json(data.decode(errors="replace")), None)
        else:
            path.write_bytes(data)
            exercise(configs.read_config(path), path)
    except configs.ConfigError as error:
        assert all(problem.message and problem.fix for problem in error.problems)
        assert all(line.isprintable() for line in error.message.split("\n"))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        seeds = Path(folder, "seeds")
        seeds.mkdir()
        for index, seed in enumerate(SEEDS):
            (seeds / str(index)).write_text(seed)
        path = Path(folder, "config.pbtxt")
        atheris.Setup([*sys.argv, str(seeds)], lambda data: try_one(data, path))
        atheris.Fuzz()


if __name__ == "__main__":
    main()
