"""Chat and completion with a real model, beside transformers' `generate`."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.support.repository import gives, takes, write_model
from tests.support.waiting import TIMEOUT, wait_until
from tests.transformers_backend.hub import (
    GPT,
    MINILM,
    QUESTIONS,
    RERANKER,
    client_of,
    folder_of,
    post,
    reference,
    run_rag_example,
    summary,
)

CHAT = "gpt"
END_TOKEN = "50256"
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"$ref": "#/$defs/city"}},
            "required": ["city"],
            "$defs": {"city": {"enum": ["Paris", "Rome"]}},
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}
# It has the tensors of Triton's vLLM backend. It says what it is told to, or else what it got.
PARROT = """
import json, numpy as np
def execute(requests):
    for request in requests:
        prompt = request.inputs["text_input"][0].decode()
        sampling = json.loads(request.inputs["sampling_parameters"][0])
        text = prompt.split("say:")[1].split("\\nassistant:")[0] if "say:" in prompt else None
        for letter in text or json.dumps([prompt, sampling]):
            request.send({"text_output": np.array([letter.encode()], object)})
        request.respond()
"""


class City(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=12)
    is_capital: bool


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """DistilGPT2, with a chat template."""
    (folder := tmp_path_factory.mktemp("hub") / CHAT).mkdir()
    for file in folder_of(GPT).iterdir():
        (folder / file.name).symlink_to(file)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def server(serve, folder, tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    config = (
        'backend: "scripted" model_transaction_policy { decoupled: true }',
        *(takes(name, "BYTES", [1]) for name in ("text_input", "sampling_parameters")),
        gives("text_output", "BYTES", [-1]),
    )
    tokenizer = f'parameters {{ key: "tokenizer" value {{ string_value: "{folder}" }} }}'
    write_model(repository, "parrot", *config, tokenizer, files={"script.py": PARROT})
    write_model(repository, "mute", *config, files={"script.py": PARROT})
    return serve(
        *(f"hf:{name}" for name in (folder, MINILM, RERANKER)), "--cpu-budget=1", beside=repository
    )


@pytest.fixture(scope="module")
def ask(server):
    def create(question=QUESTIONS[0], **options):
        messages = [{"role": "user", "content": question}] if type(question) is str else question
        options = {"model": CHAT, "temperature": 0, "max_tokens": 10} | options
        return client_of(server).chat.completions.create(messages=messages, **options)

    return create


@pytest.fixture(scope="module")
def library(folder):
    return reference(folder)


def texts(answer):
    return [choice.message.content for choice in answer.choices]


def test_greedy_output_is_generates_alone_and_beside_others(ask, library):
    expected = list(map(library, QUESTIONS))
    assert summary(ask()) == expected[0]
    with ThreadPoolExecutor(6) as pool:
        sampled = pool.submit(ask, temperature=1.5, top_p=0.9, n=2)
        bad = pool.submit(ask, logit_bias={"999999": 1})
        assert list(map(summary, pool.map(ask, QUESTIONS))) == expected
    assert len(texts(sampled.result())) == 2
    assert "outside the model's" in str(bad.exception())


def test_a_stream_adds_up_to_the_same(ask):
    whole = ask()
    *chunks, last = ask(stream=True, stream_options={"include_usage": True})
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(each.delta.content or "" for each in choices) == texts(whole)[0]
    assert (choices[0].delta.role, len(choices) > 5) == ("assistant", True)
    assert [each.finish_reason for each in choices[-2:]] == [None, "length"]
    assert (last.usage, last.choices, last.id) == (whole.usage, [], chunks[0].id)


def test_stop_strings_the_length_and_the_end_token_end_an_answer(ask):
    def outcome(**options):
        (choice,) = ask(**options).choices
        return choice.message.content, choice.finish_reason

    tokens = [each.token for each in ask(logprobs=True).choices[0].logprobs.content]
    whole, across = "".join(tokens), tokens[1][-1] + tokens[2] + tokens[3][0]
    assert outcome(stop=["zzz", across]) == (whole.partition(across)[0], "stop")
    assert outcome(max_completion_tokens=2, stop=across) == ("".join(tokens[:2]), "length")
    assert outcome(logit_bias={END_TOKEN: 100}) == ("", "stop")


def test_a_seed_repeats_its_choices(ask):
    first, again, other = (
        texts(ask(temperature=1.8, seed=seed, n=2, max_tokens=5)) for seed in (1, 1, -7)
    )
    assert first == again != other
    assert first[0] != first[1]


def test_logprobs(ask):
    choice = ask(logprobs=True, top_logprobs=3, max_tokens=4).choices[0]
    tokens = choice.logprobs.content
    assert "".join(each.token for each in tokens) == choice.message.content
    for each in tokens:
        best = [other.logprob for other in each.top_logprobs]
        assert 0 > each.logprob == best[0] >= best[1] >= best[2]


def test_completions(server, library):
    prompts = ["Once upon a time", "1, 2, 3,"]
    options = {"model": CHAT, "prompt": prompts, "temperature": 0, "max_tokens": 10}
    create = client_of(server).completions.create
    answer = create(**options, logprobs=1, extra_body={"repetition_penalty": 1.3})
    expected = [library(each, False, repetition_penalty=1.3)[0] for each in prompts]
    assert [choice.text for choice in answer.choices] == expected
    assert answer.choices[0].logprobs.text_offset[0] == len(prompts[0])
    chunks = [chunk.choices[0] for chunk in create(**options, stream=True, echo=True)]
    echoed = "".join(each.text for each in chunks if each.index == 1)
    assert echoed == prompts[1] + library(prompts[1], False)[0]


def test_clients_of_tritons_vllm_backend(server, library):
    path, prompt = f"/v2/models/{CHAT}/generate", "Once upon a time"
    parameters = {"stream": False, "temperature": 0, "max_tokens": 10, "stop": ["zzz"]}
    answer = post(server, path, text_input=prompt, parameters=parameters)
    assert answer["text_output"] == prompt + library(prompt, False)[0]
    refusal = post(server, path, 400, text_input=prompt, sampling_parameters='{"beams": 2}')
    assert "beams" in refusal["error"]


def test_the_rag_example(server):
    said = run_rag_example(server, "When does the bakery open?", "parrot")
    assert json.loads(said)[0].startswith("user: The bakery opens at 7 am.")


def test_langchain_streams_and_gets_structured_output(server, library):
    from langchain_openai import ChatOpenAI

    url = f"http://{server.http}/v1"
    model = ChatOpenAI(base_url=url, api_key="unused", model=CHAT, temperature=0, max_tokens=40)
    streamed = "".join(chunk.content for chunk in model.stream(QUESTIONS[0]))
    assert streamed.startswith(library(QUESTIONS[0])[0])
    assert isinstance(model.with_structured_output(City).invoke(QUESTIONS[0]), City)


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "weather"}}]
)
def test_a_call_that_is_demanded_fits_its_schema(ask, choice):
    options = {"tools": [WEATHER, CLOCK], "tool_choice": choice, "max_tokens": 40}
    (answer,) = ask("What is the weather in Paris?", **options).choices
    (call,) = answer.message.tool_calls
    allowed = [("weather", {"city": "Paris"}), ("weather", {"city": "Rome"}), ("clock", {})]
    assert (call.function.name, json.loads(call.function.arguments)) in allowed
    assert (answer.finish_reason, answer.message.content) == ("tool_calls", None)


@pytest.mark.parametrize("stream", [False, True])
def test_calls_are_found_in_what_a_model_writes(server, stream):
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>'
    messages = [{"role": "user", "content": f"say:One moment.{call}{call}"}]
    options = {"model": "parrot", "messages": messages, "tools": [WEATHER]}
    chat = client_of(server).chat.completions
    if stream:
        state = ChatCompletionStreamState()
        for chunk in chat.create(**options, stream=True):
            state.handle_chunk(chunk)
    (answer,) = (state.get_final_completion() if stream else chat.create(**options)).choices
    assert (answer.message.content, answer.finish_reason) == ("One moment.", "tool_calls")
    assert [each.function.arguments for each in answer.message.tool_calls] == [
        '{"city": "Rome"}'
    ] * 2


def test_a_users_own_model_gets_the_templated_prompt(ask):
    called = {"id": "1", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "assistant", "content": None, "tool_calls": [called]},
        {"role": "tool", "tool_call_id": "1", "content": "noon"},
    ]
    answer = ask(messages, model="parrot", tools=[CLOCK], stop="x")
    prompt, sampling = json.loads(texts(answer)[0])
    assert prompt.startswith("system: Be brief.\n\nYou may call")
    assert prompt.endswith("returned: noon\nassistant:")
    assert '<tool_call>{"name": "clock", "arguments": {}}</tool_call>' in prompt
    assert sampling == {"max_tokens": 10, "temperature": 0, "stop": "x"}
    assert answer.usage.completion_tokens > answer.usage.prompt_tokens > 50
    with pytest.raises(openai.BadRequestError, match="'tokenizer'"):
        ask(model="mute")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"question": "word " * 2000}, "the prompt has 2007"),
        ({"question": "a" * 5_000_000}, "maximum context length is 1024"),
        ({"question": []}, "messages"),
        ({"question": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"max_tokens": 2000}, "may have 2000"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"logit_bias": {"the": 1}}, "logit_bias"),
        ({"n": 65}, "64"),
        ({"top_logprobs": 2}, "needs 'logprobs'"),
        ({"functions": [{"name": "a"}]}, "'functions' is not supported"),
        ({"tool_choice": "required"}, "no 'tools'"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 5}}}},
            "schema",
        ),
    ],
)
def test_a_bad_request_is_a_400_that_names_the_cause(ask, options, words, stream):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        ask(**options, stream=stream)
    is_too_long = "maximum context length" in refusal.value.message
    assert refusal.value.code == ("context_length_exceeded" if is_too_long else None)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_reads_nothing_stalls_nobody_and_its_leaving_frees_its_slot(
    server, ask, stream
):
    def count(name, **labels):
        return server.metric(name, model=CHAT, **labels)

    cancelled = count("nv_inference_request_failure", reason="CANCELED")
    started = count("nv_inference_exec_count")
    fields = {"model": CHAT, "prompt": "a", "max_tokens": 1000, "ignore_eos": True}
    body = json.dumps(fields | {"stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.ports["http"]), TIMEOUT) as client:
        client.sendall((head + body).encode())
        wait_until(lambda: count("nv_inference_exec_count") > started)
        assert ask(max_tokens=2).usage.completion_tokens == 2
    wait_until(lambda: count("nv_inference_request_failure", reason="CANCELED") == cancelled + 1)
