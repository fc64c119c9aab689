"""Anthropic's messages as a conversation."""

import json

from stokehold.openai_format.call import Json, object_in, objects_in, required
from stokehold_core.jobs.errors import InvalidRequest

# Some clients begin the system prompt with this. It differs in each call, so no prefix would be cached.
_BILLING_LINE = "x-anthropic-billing-header"

_Blocks = list[tuple[Json, str]]  # each with its place in the body


def conversation_of(body: Json) -> list[Json]:
    """Many chat templates take one system message, at the start, so all are joined there."""
    system = _system_texts(body.get("system") or [], "system")
    turns: list[tuple[str, _Blocks]] = []
    for index, message in enumerate(objects_in(required(body, "messages"), "messages")):
        at, role = f"messages[{index}].content", message.get("role")
        content = required(message, "content", f"messages[{index}].")
        if role == "system":
            system += _system_texts(content, at)
            continue
        if role not in ("user", "assistant"):
            raise InvalidRequest(f"messages[{index}].role must be user, assistant or system")
        if not turns or turns[-1][0] != role:  # as at Anthropic, one role's messages in a row are one turn
            turns.append((role, []))
        turns[-1][1].extend((block, at) for block in _blocks(content, at))
    if not turns:
        raise InvalidRequest("messages is empty")
    conversation = [{"role": "system", "content": "\n\n".join(system)}] if system else []
    for role, blocks in turns:
        conversation += _user_messages(blocks) if role == "user" else [_assistant_message(blocks)]
    return conversation


def _blocks(content: object, where: str) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else objects_in(content, where)


def _string(block: Json, key: str, where: str) -> str:
    if not isinstance(value := block.get(key), str):
        raise InvalidRequest(f"{where}: {key} is required, as a string")
    return value


def _system_texts(content: object, where: str) -> list[str]:
    texts = [_string(block, "text", where) for block in _blocks(content, where)]
    return [text for text in texts if text and not text.startswith(_BILLING_LINE)]


def _user_messages(blocks: _Blocks) -> list[Json]:
    """Each tool's result is a message of its own. It holds only text, so its images join the user's."""
    results, parts = [], []
    for block, where in blocks:
        if block.get("type") != "tool_result":
            parts.append(_part(block, where))
            continue
        returned = [_part(inner, where) for inner in _blocks(block.get("content") or [], where)]
        text = "\n".join(part["text"] for part in returned if "text" in part)
        if block.get("is_error"):  # chat templates have no place for the flag
            text = f"Error: {text}"
        call_id = _string(block, "tool_use_id", where)
        results.append({"role": "tool", "tool_call_id": call_id, "content": text})
        parts += [part for part in returned if "text" not in part]
    return [*results, {"role": "user", "content": _content(parts)}] if parts or not results else results


def _assistant_message(blocks: _Blocks) -> Json:
    message: Json = {"role": "assistant"}
    parts, thoughts = [], []
    for block, where in blocks:
        match block.get("type"):
            case "thinking":
                thoughts.append(_string(block, "thinking", where))
            case "redacted_thinking":  # only Anthropic can read it
                pass
            case "tool_use":
                arguments = json.dumps(object_in(block, "input"))  # with the spaces that models write
                function = {"name": _string(block, "name", where), "arguments": arguments}
                call = {"id": _string(block, "id", where), "type": "function", "function": function}
                message.setdefault("tool_calls", []).append(call)
            case _:
                parts.append(_part(block, where))
    if thoughts:
        message["reasoning"] = "\n".join(thoughts)
    return message | {"content": _content(parts)}


def _part(block: Json, where: str) -> Json:
    match block.get("type"):
        case "text":
            return {"type": "text", "text": _string(block, "text", where)}
        case "image":
            return {"type": "image_url", "image_url": {"url": _image_url(object_in(block, "source"), where)}}
        case other:
            raise InvalidRequest(f"{where}: a block of type {other!r:.50} is not supported there")


def _image_url(source: Json, where: str) -> str:
    if source.get("type") == "url":
        return _string(source, "url", where)
    if source.get("type") != "base64":
        raise InvalidRequest(f"{where}: an image's source must be of type base64 or url")
    return f"data:{_string(source, 'media_type', where)};base64,{_string(source, 'data', where)}"


def _content(parts: list[Json]) -> str | list[Json]:
    parts = [part for part in parts if part.get("text") != ""]
    if all("text" in part for part in parts):  # some templates would run separate parts together
        return "\n".join(part["text"] for part in parts)
    return parts
