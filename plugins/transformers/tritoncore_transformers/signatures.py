"""Each task's tensors. The backend serves them over KServe, and the routes call them."""

from dataclasses import dataclass, field

from tritoncore.backend import ModelConfig, ModelContext, TensorSpec, complete_config
from tritoncore_transformers.values import invalid

TASK_KEY = "tritoncore.task"
HUB_NAME_KEY = "hub_name"
CONCURRENT_GENERATIONS = 64
_DEFAULTS = {
    # The rest wait in the server's queue, under its limits and priorities.
    "generate": {"tritoncore.max_unfinished_requests": str(CONCURRENT_GENERATIONS)},
    # The backend cuts a batch by its tokens, which the server's tuner cannot see.
    **{task: {"tritoncore.tune": "off"} for task in ("embed", "rerank", "classify")},
}


@dataclass(frozen=True)
class Signature:
    """Inputs have one element for each row. Outputs also have their dims."""

    inputs: dict[str, str]
    outputs: dict[str, tuple[str, list[int]]]
    max_batch_size: int = 0
    optional_inputs: dict[str, str] = field(default_factory=dict)


_COUNT = {"token_count": ("INT32", [1])}
_CLASSES = {"label": ("STRING", [-1]), "score": ("FP32", [-1]), "logits": ("FP32", [-1])}
SWITCHES = (
    "stream",
    "exclude_input_in_output",
    "return_finish_reason",
    "return_cumulative_logprob",
    "return_logprobs",
    "return_num_input_tokens",
    "return_num_output_tokens",
)
SIGNATURES = {
    "embed": Signature({"text": "STRING"}, {"embedding": ("FP32", [-1])} | _COUNT, 128),
    "rerank": Signature(
        {"query": "STRING", "document": "STRING"},
        {"score": ("FP32", [1]), "logit": ("FP32", [1])} | _COUNT,
        128,
    ),
    "classify": Signature({"text": "STRING"}, _CLASSES | _COUNT, 128, {"text_pair": "STRING"}),
    "classify_image": Signature({"image": "STRING"}, _CLASSES, 8),
    "transcribe": Signature(
        {"audio": "STRING"},
        {
            "text": ("STRING", [1]),
            "language": ("STRING", [1]),
            "duration": ("FP32", [1]),
            "piece_text": ("STRING", [-1]),
            "piece_times": ("FP32", [-1, 2]),
        },
    ),
    # The names of Triton's vLLM backend, so that its clients work, and `chat_input`.
    "generate": Signature(
        {},
        {
            "text_output": ("STRING", [-1]),
            "finish_reason": ("STRING", [-1]),
            "cumulative_logprob": ("FP32", [-1]),
            "logprobs": ("STRING", [-1]),
            "num_input_tokens": ("UINT32", [1]),
            "num_output_tokens": ("UINT32", [-1]),
        },
        optional_inputs=dict.fromkeys(("text_input", "chat_input", "sampling_parameters"), "STRING")
        | dict.fromkeys(SWITCHES, "BOOL"),
    ),
}


def parameter(config: ModelConfig, key: str) -> str:
    # Indexing a protobuf map adds the key.
    return config.parameters[key].string_value if key in config.parameters else ""


def complete(model: ModelContext, task: str, hub_name: str) -> None:
    """Gives the config its task's tensors, and checks any that it lists."""
    config, signature = model.config, SIGNATURES[task]
    config.parameters[TASK_KEY].string_value = task
    if hub_name:
        config.parameters[HUB_NAME_KEY].string_value = hub_name
    if task == "generate":
        config.model_transaction_policy.decoupled = True
    for key, value in _DEFAULTS.get(task, {}).items():
        config.parameters[key].string_value = parameter(config, key) or value
    if signature.max_batch_size and config.HasField("max_batch_size") and not config.max_batch_size:
        raise invalid(f"the task '{task}' takes rows, so max_batch_size must be 1 or more")
    listed = {each.name for each in config.input}
    for name in signature.optional_inputs:
        if name not in listed:
            config.input.add(name=name, optional=True)

    rows = (-1,) if signature.max_batch_size else ()
    inputs = signature.inputs | signature.optional_inputs
    complete_config(
        config,
        inputs=[_spec(name, kind, (*rows, 1)) for name, kind in inputs.items()],
        outputs=[_spec(n, kind, (*rows, *dims)) for n, (kind, dims) in signature.outputs.items()],
        can_batch=bool(rows),
        default_max_batch_size=signature.max_batch_size,
        auto_complete=True,
    )


def _spec(name: str, kind: str, shape: tuple[int, ...]) -> TensorSpec:
    types = ModelConfig.DESCRIPTOR.file.enum_types_by_name["DataType"].values_by_name
    return TensorSpec(name, types[f"TYPE_{kind}"].number, shape)
