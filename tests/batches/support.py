"""What a Batch user's script does, with OpenAI's own SDK."""

import json

from openai import OpenAI

from tests.support import PATIENCE, eventually

CHAT = "/v1/chat/completions"
ENDED = ("completed", "failed", "expired", "cancelled")


def sdk(gateway, key="unused"):
    return OpenAI(base_url=f"{gateway.url}/v1", api_key=key, max_retries=0, timeout=PATIENCE)


def line(custom_id, url, **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def chat_line(custom_id, text, model="chat", **body):
    return line(custom_id, CHAT, model=model, messages=[{"role": "user", "content": text}], **body)


def jsonl(lines):
    return "".join((each if isinstance(each, str) else json.dumps(each)) + "\n" for each in lines).encode()


def upload(openai, content=b"{}\n", name="input.jsonl", **options):
    return openai.files.create(file=(name, content), purpose="batch", **options)


def start(openai, lines, endpoint=CHAT, window="24h", **options):
    file = upload(openai, lines if isinstance(lines, bytes) else jsonl(lines))
    return openai.batches.create(
        input_file_id=file.id, endpoint=endpoint, completion_window=window, **options
    )


def once(openai, batch, condition, timeout=PATIENCE):
    """The batch, as first seen to meet the condition."""
    return eventually(lambda: condition(seen := openai.batches.retrieve(batch.id)) and seen, timeout)


def ended(openai, batch, timeout=PATIENCE):
    return once(openai, batch, lambda seen: seen.status in ENDED, timeout)


def records(openai, file_id):
    """An output or error file's lines by custom_id, of which none may come twice."""
    lines = (
        [json.loads(text) for text in openai.files.content(file_id).content.splitlines()] if file_id else []
    )
    by_id = {record["custom_id"]: record for record in lines}
    assert len(by_id) == len(lines)
    return by_id


def answers(openai, batch):
    bodies = {id: record["response"]["body"] for id, record in records(openai, batch.output_file_id).items()}
    return {id: body["choices"][0]["message"]["content"].strip() for id, body in bodies.items()}
