"""Tool calls: the schema that forces one, and finding them in what a model wrote."""

import json
import re
import uuid
from typing import Annotated, Any, Literal

import msgspec

from tritoncore_transformers.generation.prompts import CALL_TAGS
from tritoncore_transformers.generation.stops import Stops
from tritoncore_transformers.values import invalid

_TAGGED = re.compile(rf"{CALL_TAGS[0]}(.*?)(?:{CALL_TAGS[1]}|\Z)", re.DOTALL)


class Function(msgspec.Struct, omit_defaults=True):
    name: Annotated[str, msgspec.Meta(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None

    @property
    def schema(self) -> dict[str, Any]:
        """Unless told otherwise, a small model would go on inventing arguments."""
        return {"type": "object", "additionalProperties": False} | (self.parameters or {})


class Tool(msgspec.Struct):
    type: Literal["function"]
    function: Function


ToolChoice = Literal["none", "auto", "required"] | Tool


class Toolbox:
    def __init__(self, tools: list[Tool], choice: ToolChoice, parallel: bool) -> None:
        self.offered = [] if choice == "none" else tools
        self.functions = {tool.function.name: tool.function for tool in self.offered}
        self.most = None if parallel else 1
        self.is_forced = choice not in ("none", "auto")
        if isinstance(choice, Tool):
            if (name := choice.function.name) not in self.functions:
                raise invalid(f"'tool_choice' names {name!r:.80}, which is not among 'tools'")
            self.functions = {name: self.functions[name]}
        elif self.is_forced and not tools:
            raise invalid("'tool_choice' is required, but there are no 'tools'")

    def schema(self) -> dict[str, Any] | None:
        """For a call that must be made: its arguments, or among several tools the whole call."""
        if not self.is_forced:
            return None
        if len(self.functions) == 1:
            return next(iter(self.functions.values())).schema
        calls = [
            {
                "type": "object",
                "properties": {
                    "name": {"const": name},
                    # The id makes the function's references mean its own definitions.
                    "arguments": function.schema | {"$id": f"urn:tool:{number}"},
                },
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
            for number, (name, function) in enumerate(self.functions.items())
        ]
        return {"anyOf": calls}


class CallReader:
    """Divides one choice's text into content and calls.

    It knows calls between `<tool_call>` tags, as Qwen, Hermes and SmolLM write them, and an answer
    that is nothing but JSON, as from Llama and Mistral. What turns out to be no call is content.
    """

    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self._tag = Stops([CALL_TAGS[0]])
        self._opening: str | None = ""
        """All the text, for as long as it may be JSON."""

    def feed(self, text: str) -> str:
        """Returns what is known to be content."""
        if not self._toolbox.functions:
            return text
        if self._opening is not None:
            self._opening += text
            if self._opening.lstrip()[:1] in ("", "{", "["):
                return ""
            text, self._opening = self._opening, None
        return self._tag.feed(text)

    def finish(self) -> tuple[str, list[dict[str, Any]]]:
        """The rest of the content, and the calls."""
        toolbox, rest = self._toolbox, self._opening or self._tag.held
        if toolbox.is_forced and len(toolbox.functions) == 1:
            return "", [_call(next(iter(toolbox.functions)), rest)]
        try:
            written = [json.loads(each) for each in _TAGGED.findall(rest) or [rest]]
            listed = [call for each in written for call in (each if type(each) is list else [each])]
            calls = [self._checked(call) for call in listed]
        except (ValueError, LookupError, TypeError, RecursionError):
            calls = []
        if not calls:
            return rest, []
        return _TAGGED.sub("", rest).strip() if self._tag.found else "", calls[: toolbox.most]

    def _checked(self, call: dict[str, Any]) -> dict[str, Any]:
        name = self._toolbox.functions[call["name"]].name
        arguments = call.get("arguments", call.get("parameters", {}))
        text = (
            arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        )
        return _call(name, text)


def _call(name: str, arguments: str) -> dict[str, Any]:
    # Mistral's template takes only ids of nine letters and digits.
    function = {"name": name, "arguments": arguments}
    return {"id": uuid.uuid4().hex[:9], "type": "function", "function": function}
