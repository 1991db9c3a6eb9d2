"""A row's prompt and tools, checked and in one form. Each function raises ValueError with the cause and the fix."""

import json
import re
from typing import Any

Messages = list[dict[str, Any]]
ToolSchemas = list[dict[str, Any]]  # in OpenAI's form

_DEMONSTRATION_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_CHAT_IN_A_CELL = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_SURROGATE = re.compile("[\ud800-\udfff]")


def checked_text(name: str, text: str) -> str:
    if not text.isascii() and (half := _SURROGATE.search(text)):
        raise ValueError(f"'{name}' has half of a character, {half[0]!a}, as cutting an emoji leaves it. Remove that")
    return text


def checked_prompt(name: str, prompt: Any, may_be_empty: bool = False) -> str | Messages:
    if may_be_empty and prompt in (None, "", []):
        return ""
    if isinstance(prompt, str) and _CHAT_IN_A_CELL.match(prompt):
        prompt = _parsed(name, prompt, "a list of messages")
    if isinstance(prompt, str) and prompt.strip():
        return checked_text(name, prompt)
    if isinstance(prompt, list) and prompt and all(map(_is_message, prompt)):
        messages = [_checked_message(name, message) for message in prompt]
        asking = [message for message in messages if message["role"] != "assistant"]
        if not asking or not (may_be_empty or asking[-1]["role"] == "tool" or asking[-1]["content"].strip()):
            raise ValueError(f"'{name}' asks nothing: its last message to the model is empty or missing. Fill it in")
        return messages
    raise ValueError(f"'{name}' must be text, or a list of messages with a role and text content, not {prompt!r:.40}")


def tools_of(value: Any) -> ToolSchemas | None:
    """None for a column of that name that holds no schemas."""
    if isinstance(value, str) and re.match(r"\s*\[\s*\{", value):
        value = _parsed("tools", value, "a list of schemas")
    if isinstance(value, list) and all(isinstance(tool, str) and tool.lstrip().startswith("{") for tool in value):
        value = [_parsed("tools", tool, "a list of schemas") for tool in value]
    if not isinstance(value, list) or not value or not all(isinstance(tool, dict) for tool in value):
        return None
    checked_text("tools", json.dumps(value, ensure_ascii=False, default=str))
    return [_without_nulls(tool) for tool in value]


def checked_messages(name: str, messages: Any) -> Messages:
    """A dialogue, in which a tool call has the form that chat templates take: its arguments are a dict."""
    if isinstance(messages, str) and _CHAT_IN_A_CELL.match(messages):
        messages = _parsed(name, messages, "a list of messages")
    if not isinstance(messages, list) or not messages or not all(map(_is_message, messages)):
        raise ValueError(f"'{name}' must be a list of messages with a role and text content, not {messages!r:.80}")
    checked = []
    for message in messages:
        calls = [_checked_call(name, call) for call in message.get("tool_calls") or []]
        message = _checked_message(name, message | {"tool_calls": None})
        checked.append(message | {"tool_calls": calls} if calls else message)
    return checked


def checked_demonstration(name: str, messages: Any) -> Messages:
    """A stored dialogue. Parquet gives each call the arguments of all others, as nulls."""
    if isinstance(messages, list) and all(map(_is_message, messages)):
        messages = [message | {"tool_calls": _without_nulls(message.get("tool_calls"))} for message in messages]
    checked = checked_messages(name, messages)
    for message in checked:
        if message["role"] not in _DEMONSTRATION_ROLES:  # a reply by "Assistant" or "gpt" would not be trained on
            roles = ", ".join(_DEMONSTRATION_ROLES)
            raise ValueError(f"'{name}' has the role {message['role']!r:.40}. Rename it to one of {roles}")
    return checked


def _checked_call(name: str, call: Any) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"'{name}' has a tool call that names no function: {call!r:.80}")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = _parsed(name, arguments, "it has a tool call's arguments as text")
    checked = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return {"id": call["id"]} | checked if call.get("id") else checked


def _parsed(name: str, cell: str, what: str) -> Any:
    try:
        return json.loads(cell)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"'{name}' looks like {what}, but is not JSON. Save it as JSON") from error


def _is_message(value: Any) -> bool:
    has_role = isinstance(value, dict) and isinstance(value.get("role"), str) and value["role"]
    return bool(has_role and ("content" in value or "tool_calls" in value))


def _checked_message(name: str, message: dict[str, Any]) -> dict[str, Any]:
    message = _without_nulls(message)
    content = message.get("content")
    if content is None and message["role"] in ("system", "assistant"):
        content = ""
    if isinstance(content, list):
        content = "".join(_text_of_part(name, part) for part in content)
    if not isinstance(content, str):
        raise ValueError(f"the content of a {message['role']} message in '{name}' must be text, not {content!r:.40}")
    checked_text(name, json.dumps(message, ensure_ascii=False, default=str))
    return message | {"content": content}


def _text_of_part(name: str, part: Any) -> str:
    is_text = isinstance(part, dict) and part.get("type", "text") in ("text", "input_text", "output_text")
    if not is_text or not isinstance(part.get("text"), str):
        raise ValueError(f"'{name}' has the part {part!r:.40}, and the model is given text only. Remove it")
    return str(part["text"])


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object the keys that any has."""
    if isinstance(value, dict):
        return {key: _without_nulls(member) for key, member in value.items() if member is not None}
    if isinstance(value, list):
        return [_without_nulls(member) for member in value]
    return value
