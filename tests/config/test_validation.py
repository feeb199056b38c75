import pytest

from tritoncore.config import ConfigError, require_valid, validate_config
from tritoncore.config.rules.fields import NO_EFFECT, READ_ONLY_BY
from tritoncore.config.schema import ModelConfig

BASE = """\
backend: "python" max_batch_size: 4
input { name: "x" data_type: TYPE_FP32 dims: [ -1 ] }
output { name: "y" data_type: TYPE_FP32 dims: [ 2 ] }
"""


def tensor(fields):
    return f'input {{ name: "z" data_type: TYPE_FP32 {fields} }}'


def control(fields):
    return f'sequence_batching {{ control_input {{ name: "c" control {{ {fields} }} }} }}'


def state(initial):
    return (
        'sequence_batching { state { input_name: "s" output_name: "t" data_type: TYPE_FP32 '
        f"dims: [ -1, 2 ] initial_state {{ {initial} }} }} }}"
    )


def warmup(fields, rows=1):
    return f'model_warmup {{ batch_size: {rows} inputs {{ key: "x" value {{ {fields} }} }} }}'


def setting(name, value):
    return f'parameters {{ key: "tritoncore.{name}" value {{ string_value: "{value}" }} }}'


ZEROS = "data_type: TYPE_FP32 dims: [ 3 ] zero_data: true"

SOUND = [
    "dynamic_batching { max_queue_delay_microseconds: 007 }",
    r'parameters { key: "k" value { string_value: "one\n" "C:\\temp 0100" } }',
    "",
    tensor("dims: [ 1 ] reshape { shape: [] }"),
    tensor("dims: [ 2, 3, -1, 4 ] reshape { shape: [ 6, -1, 2, 2 ] }"),
    'batch_input { target_name: "n" source_input: "x" data_type: TYPE_INT64 }',
    'batch_output { target_name: "y" source_input: "x" }',
    'default_model_filename: "../shared.py"',
    'platform: "anything" runtime: "model.py"',
    "dynamic_batching { priority_levels: 2 default_priority_level: 2 }",
    control("kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_STRING"),
    state("data_type: TYPE_FP32 dims: [ 0, 2 ] zero_data: true"),
    warmup(ZEROS, rows=4),
    warmup(ZEROS) * 2,
    setting("staged_batches", 0) + setting("execute_timeout_secs", 0.5),
    setting("any_rank", "x") + setting("isolate_gpu", "True"),
]

ERRORS = [
    ("input { data_type: TYPE_FP32 dims: [ 1 ] }", "input 2 has no name"),
    ('input { name: "z" dims: [ 1 ] }', "no data_type"),
    ('input { name: "z" data_type: 99 dims: [ 1 ] }', "99 is not a valid DataType"),
    (tensor(""), "no dims"),
    (tensor("dims: [ -2 ]"), "negative size"),
    (tensor("dims: [ 4 ] reshape { shape: [ 5 ] }"), "cannot be reshaped"),
    (tensor("dims: [ 2, -1 ] reshape { shape: [ -1, 2 ] }"), "cannot be reshaped"),
    (tensor("dims: [ 4 ] format: FORMAT_NCHW"), "needs 3 dims"),
    (tensor("dims: [ 4 ] is_shape_tensor: true"), "only TensorRT"),
    ('batch_input { target_name: "n" source_input: "q" data_type: TYPE_FP32 }', "no input 'q'"),
    ('batch_input { target_name: "n" source_input: "x" data_type: TYPE_BOOL }', "TYPE_BOOL"),
    ('batch_input { target_name: "x" source_input: "x" data_type: TYPE_FP32 }', "already an"),
    ('batch_output { target_name: "q" source_input: "x" }', "no output 'q'"),
    ('batch_output { target_name: "y" }', "needs one source_input"),
    ('default_model_filename: "../../other/1/model.py"', "not a path inside"),
    ('default_model_filename: "/etc/model.py"', "not a path inside"),
    (
        'output { name: "l" data_type: TYPE_FP32 dims: [ 1 ] label_filename: "../labels" }',
        "not a path inside",
    ),
    ("version_policy { latest {} }", "selects no version"),
    ("version_policy { specific {} }", "numbers of version folders"),
    ("instance_group { kind: KIND_CPU gpus: [ 0 ] }", "KIND_CPU lists gpus"),
    ('instance_group { profile: "0" }', "only TensorRT"),
    ("dynamic_batching { preferred_batch_size: [ 8 ] }", "8 exceeds max_batch_size 4"),
    ("dynamic_batching { preferred_batch_size: [ 0 ] }", "below 1"),
    ("dynamic_batching { priority_levels: 2 }", "default_priority_level is 0"),
    (
        "dynamic_batching { priority_levels: 1 default_priority_level: 1 "
        "priority_queue_policy { key: 3 value {} } }",
        "priority 3",
    ),
    (
        "dynamic_batching { priority_levels: 2 default_priority_level: 1 preserve_ordering: true }",
        "several priority levels",
    ),
    (
        "dynamic_batching { preserve_ordering: true default_queue_policy "
        "{ timeout_action: DELAY default_timeout_microseconds: 1 } }",
        "DELAY",
    ),
    ("sequence_batching { direct { minimum_slot_utilization: nan } }", "not a fraction"),
    ("sequence_batching { oldest { preferred_batch_size: [ 5 ] } }", "exceeds"),
    (control("int32_false_true: [ 1 ]"), "one pair"),
    (control("int32_false_true: [ 0, 1 ] fp32_false_true: [ 0, 1 ]"), "one pair"),
    (control("kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_FP32"), "sequence's id"),
    (state("data_type: TYPE_INT32 dims: [ 1, 2 ] zero_data: true"), "unlike the state"),
    (state("data_type: TYPE_FP32 dims: [ -1, 2 ] zero_data: true"), "dims [-1, 2]"),
    (state("data_type: TYPE_FP32 dims: [ 1, 2 ]"), "has no data"),
    (warmup(ZEROS, rows=5), "batch_size 5"),
    (warmup(ZEROS.replace("FP32", "FP16")), "is TYPE_FP16"),
    (warmup(ZEROS.replace("3 ]", "1, 3 ]")), "dims [1, 3]"),
    ("model_warmup { batch_size: 1 }", "lacks input 'x'"),
    ("response_cache { enable: true } model_transaction_policy { decoupled: true }", "cached"),
    (
        'model_metrics { metric_control { metric_identifier { family: "f" } '
        "histogram_options { buckets: [ 2, 1 ] } } }",
        "rising order",
    ),
    (setting("staged_batch", 1), "no setting"),
    (setting("staged_batches", -1), "cannot be '-1'"),
    (setting("max_unfinished_requests", 0), "cannot be '0'"),
    (setting("execute_timeout_secs", "nan"), "cannot be 'nan'"),
    (setting("unload_before_reload", "perhaps"), "cannot be 'perhaps'"),
    (setting("any_rank", "x,q"), "no tensor 'q'"),
    (setting("any_rank", "y"), "dims are [2]"),
]

WARNINGS = [
    ('instance_group { host_policy: "numa0" }', "instance_group.host_policy has no effect"),
    ("optimization { eager_batching: true }", "optimization.eager_batching has no effect"),
    ("optimization { cuda { graphs: true } }", "the python backend does not use it"),
    ('runtime: "libtriton_python.so"', "runtime has no effect"),
    ('parameters { key: "a" value { string_value: "${dir}/x" } }', "placeholder ${dir}"),
    ("dynamic_batching { priority_queue_policy { key: 1 value {} } }", "without priority_levels"),
    (tensor("dims: [ 0 ]"), "always empty"),
    ("dynamic_batching { max_queue_delay_microseconds: 0100 }", "octal and means 64"),
    (tensor("dims: [ 1,024 ]"), "octal and means 20"),
    ("version_policy { specific { versions: [ 1,000 ] } }", "entry of its own"),
    ('batch_input { source_input: "x" data_type: TYPE_FP32 target_name: ["a" "b"] }', "joined"),
    (r'default_model_filename: "exports\new.py"', "starts an escape"),
    (r'parameters { key: "k" value { string_value: "C:\temp" } }', "starts an escape"),
    ("instance_group { count: -1 }", "negative"),
    (BASE.splitlines()[2], "'y' is listed twice"),
    ('input { name: "x" data_type: TYPE_FP32 }', "'x' is listed twice"),
    (warmup(ZEROS, rows=0), "is skipped"),
    ('model_warmup { name: "empty" }', "is skipped"),
    (warmup(f'{ZEROS} }} }} inputs {{ key: "q" value {{ {ZEROS}'), "unknown input 'q'"),
    ('batch_input { source_input: "x" data_type: TYPE_FP32 }', "no target_name"),
    ("instance_group { secondary_devices {} }", "secondary_devices has no effect"),
    ("instance_group { rate_limiter { resources { count: 1 } } }", "no name"),
    (setting("staged_batches", 1) * 2, "parameters has the key 'tritoncore.staged_batches' more"),
    ('metric_tags [ { key: "ab" value: "1" }, { key: "a" "b" } ]', "key 'ab' more than once"),
    (
        "dynamic_batching { priority_levels: 1 default_priority_level: 1 "
        "priority_queue_policy [ { key: 1 }, { key: 1 } ] }",
        "priority_queue_policy has the key 1 more than once",
    ),
]


@pytest.mark.parametrize("text", SOUND)
def test_sound_configs(parse, text):
    assert validate_config(parse(BASE + text)) == []


@pytest.mark.parametrize(
    ("severity", "text", "message"),
    [("error", *case) for case in ERRORS] + [("warning", *case) for case in WARNINGS],
)
def test_one_fault_gives_one_problem_on_its_line(parse, config_file, severity, text, message):
    (problem,) = validate_config(parse(BASE + text), source=config_file)
    assert message in problem.message
    assert (problem.severity, problem.file, problem.line) == (severity, config_file, 4)
    assert problem.fix


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('backend: "../../tmp"', "not the name of a backend"),
        ('backend: "tensorrt" platform: "onnxruntime_onnx"', "does not belong"),
        ('backend: "tensorrt" input { is_non_linear_format_io: true }', "not supported"),
        ('backend: "tensorrt" instance_group { secondary_devices {} }', "NVDLA"),
        ('platform: "python"', "not a platform"),
        ("max_batch_size: -1", "negative"),
        ('platform: "ensemble"', "needs steps"),
        ('platform: "ensemble" instance_group {}', "cannot have instance_group"),
    ],
)
def test_faults_of_the_whole_model(parse, text, message):
    with pytest.raises(ConfigError, match=message):
        require_valid(parse(text))


def test_every_problem_is_found_at_its_own_field(parse, config_file):
    config = parse("""\
        input [
          { name: "a" data_type: TYPE_FP32 dims: [ 1 ] },
          {
            name: "b"
          }
        ]
        input <
          name: "c" data_type: TYPE_FP32
          dims: [ -3 ]
        >
        parameters [
          { value { string_value: "1" } key: "fine" },
          { value { string_value: "x" }
            key: "tritoncore.staged_batches" }
        ]
    """)
    assert [problem.line for problem in validate_config(config, source=config_file)] == [
        4,
        4,
        9,
        14,
    ]


def test_what_the_warnings_call_ignored_is_removed(parse):
    again = 'output { name: "y" data_type: TYPE_INT8 dims: [ 1 ] }'
    config = parse(f"{BASE} {again} model_warmup {{}} {warmup(ZEROS)}")
    assert len(require_valid(config)) == 2
    assert config == parse(BASE + warmup(ZEROS))


def test_a_partial_config_passes_only_before_completion(parse):
    config = parse('input { name: "x" } dynamic_batching { preferred_batch_size: [ 2 ] }')
    assert require_valid(config, complete=False) == []
    assert len(validate_config(config)) == 3


@pytest.mark.parametrize("name", [*NO_EFFECT, *READ_ONLY_BY])
def test_fields_without_effect_are_in_the_schema(name):
    descriptor = ModelConfig.DESCRIPTOR
    for part in name.split("."):
        assert part in descriptor.fields_by_name
        descriptor = descriptor.fields_by_name[part].message_type
