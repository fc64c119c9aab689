"""What every use of aiohttp shares. With httpx in its place, a gateway adds twice as much time to a job."""

import string
import urllib.request
from typing import Any
from urllib.parse import quote, urlsplit

import aiohttp
from yarl import URL


def new_client(**options: Any) -> aiohttp.ClientSession:
    """It keeps no cookies, which would pass from one tenant's request to another's."""
    return aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar(), **options)


def as_written(url: str) -> URL:
    """aiohttp would undo some escapes, and so break the signature of a signed URL."""
    parts = urlsplit(url)
    path = quote(f"{parts.path}?{parts.query}" if parts.query else parts.path, safe=string.punctuation)
    return URL(f"{URL(url).origin()}{path}", encoded=True)


def proxy_for(url: str) -> str | None:
    """aiohttp's `trust_env` would look this up on a thread for every call, and send the logins of .netrc."""
    parts = urlsplit(url)
    if urllib.request.proxy_bypass(parts.netloc):
        return None
    return urllib.request.getproxies().get(parts.scheme)
