"""Fetching a listed URL, with no engine. test_vision.py has what is refused."""

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from stokehold import InvalidRequest
from stokehold_core.settings.model import ModelSettings
from stokehold_worker.engine.vllm.access import Access


@pytest.fixture
async def fetch():
    """fetch(path) returns the path and the cookies that the server got."""

    async def echo(request):
        reply = web.Response(text=request.raw_path + request.headers.get("cookie", ""))
        reply.set_cookie("session", "of-another-tenant")
        reply.set_status(int(request.query.get("status", 200)))
        return reply

    async with RawTestServer(echo) as server:
        origin = f"http://localhost:{server.port}"
        async with Access(ModelSettings(name="m", model="m", allow_urls=[origin])) as access:
            yield lambda path, *limit: access.fetch(origin + path, *limit)


async def test_a_signed_url_is_sent_as_written_and_no_cookie_is_kept(fetch):
    for path in ("/a%7Eb%2Fc.png?signature=x%2Fy%3A%2B&b=%7e", "/again"):
        assert await fetch(path) == path.encode()
    assert await fetch("/größe.png#part") == b"/gr%C3%B6%C3%9Fe.png"


@pytest.mark.parametrize(
    ("query", "cause"),
    [("status=302", "redirects are not followed"), ("status=404", "answered 404"), ("", "limit of 5 bytes")],
)
async def test_a_refusal_names_its_cause_and_not_the_signature(fetch, query, cause):
    with pytest.raises(InvalidRequest, match=cause) as refusal:
        await fetch(f"/a.png?signature=hush&{query}", 5)
    assert "hush" not in str(refusal.value)
