import hashlib
import json
import socket
from typing import Any, NamedTuple

import httpx

KEY_ENVIRONMENT = {
    "STOKEHOLD_API_KEY": "operator-key",
    "ACME_KEYS": "acme-old, acme-new",
    "HASTY_KEY": "hasty-key",
    "HOARDER_KEY": "hoarder-key",
    "HUMBLE_KEY": "humble-key",
}
KEYED = {
    "drain_seconds": 1,
    "allow_origins": ["https://app.example"],
    "tenants": {
        "acme": {"keys": ["env:ACME_KEYS"]},
        "zenith": {"keys": ["sha256:" + hashlib.sha256(b"zenith-key").hexdigest()]},
        "hasty": {"keys": ["env:HASTY_KEY"], "requests_per_minute": 2},
        "hoarder": {"keys": ["env:HOARDER_KEY"], "max_backlog": 2},
        "humble": {"keys": ["env:HUMBLE_KEY"], "max_priority": "low"},
    },
}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def said(text):
    return [{"role": "user", "content": text}]


class Event(NamedTuple):
    name: str | None
    id: str | None
    data: Any


def events_of(response):
    """A response's server-sent events, as they arrive."""
    assert response.headers["content-type"].startswith("text/event-stream"), response.read()
    fields = {}
    for line in response.iter_lines():
        if line:
            name, _, value = line.partition(": ")
            fields[name] = value
        elif data := fields.pop("data", None):
            yield Event(fields.get("event"), fields.get("id"), data if data == "[DONE]" else json.loads(data))
            fields = {}


def raw_post(path, body):
    content = json.dumps(body).encode()
    return (
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n".encode()
        + content
    )


def open_call(gateway, request):
    """A connection on which these bytes have been sent, and no reply awaited."""
    connection = socket.create_connection(("127.0.0.1", httpx.URL(gateway.url).port))
    connection.sendall(request)
    return connection
