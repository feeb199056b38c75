"""From a conversation to a prompt, by a tokenizer's chat template."""

import json
from functools import lru_cache
from typing import Annotated, Any

import msgspec

from tritoncore_transformers.values import invalid

CALL_TAGS = "<tool_call>", "</tool_call>"
_EXAMPLE_CALL = '{"name": NAME, "arguments": OBJECT}'.join(CALL_TAGS)


class Chat(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """What `chat_input` holds, as JSON."""

    messages: Annotated[list[dict[str, Any]], msgspec.Meta(min_length=1)]
    tools: list[dict[str, Any]] = []
    variables: dict[str, Any] = {}
    """For the template, such as `enable_thinking`."""


def render(tokenizer: Any, chat: Chat) -> str:
    from transformers.utils.chat_template_utils import render_jinja_template

    if not tokenizer.chat_template:
        raise invalid("the model has no chat template; give it a plain prompt (/v1/completions)")
    template = tokenizer.get_chat_template(tools=chat.tools or None)
    try:
        knows_tools = "tools" in template
        (prompt,), _ = render_jinja_template(
            conversations=[chat.messages if knows_tools else _with_tools_as_text(chat)],
            tools=(knows_tools and chat.tools) or None,
            chat_template=template,
            add_generation_prompt=True,
            **chat.variables | tokenizer.special_tokens_map,
        )
    except Exception as error:
        # A template may raise anything at a conversation that it was not written for.
        raise invalid(f"the model's chat template refused the messages: {error!s:.300}") from None
    return str(prompt)


def _with_tools_as_text(chat: Chat) -> list[dict[str, Any]]:
    """For a template that knows nothing of tools, and would drop them without a word."""
    messages = []
    for message in chat.messages:
        role, content = message["role"], message["content"]
        for call in message.get("tool_calls", ()):
            content += json.dumps(call["function"], ensure_ascii=False).join(CALL_TAGS)
        if role == "tool":
            role, content = "user", f"The function returned: {content}"
        messages.append({"role": role, "content": content})
    if chat.tools:
        lines = [
            *([messages.pop(0)["content"], ""] if messages[0]["role"] == "system" else []),
            "You may call these functions:",
            *(json.dumps(tool["function"], ensure_ascii=False) for tool in chat.tools),
            f"To call one, answer with {_EXAMPLE_CALL}",
        ]
        messages.insert(0, {"role": "system", "content": "\n".join(lines)})
    return messages


def render_with(tokenizer_name: str, chat: Chat) -> str:
    """For a model of another backend. It runs in a child of the server."""
    return render(_tokenizer(tokenizer_name), chat)


def count_with(tokenizer_name: str, *texts: str) -> list[int]:
    return [
        len(_tokenizer(tokenizer_name).encode(each, add_special_tokens=False)) for each in texts
    ]


@lru_cache(16)
def _tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
