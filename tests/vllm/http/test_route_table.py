"""The manual's table of `vllm serve`'s routes is true of the installed vLLM, and of the gateway."""

import ast
import re
from importlib.util import find_spec
from pathlib import Path

import httpx
import pytest

from tests.manual import ROOT

pytestmark = pytest.mark.vllm

METHODS = {"api_route", "delete", "get", "patch", "post", "put", "websocket"}
NOT_DECLARED = {"/metrics", "/docs", "/openapi.json", "/redoc"}  # a mounted app, and FastAPI's own


def vllm_routes():
    """Read from the source, since many are added only for some models, flags or variables."""
    routes = set(NOT_DECLARED)
    for file in Path(find_spec("vllm").origin).parent.glob("entrypoints/**/*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            for decorator in getattr(node, "decorator_list", ()):
                match decorator:
                    case ast.Call(ast.Attribute(attr=method), [ast.Constant(str(path)), *_]) if (
                        method in METHODS
                    ):
                        routes.add(path)
    return routes


def table():
    """Each route, with what the manual says of it."""
    section = (ROOT / "docs/gateway.md").read_text().split("## The routes of `vllm serve`")[1].split("\n#")[0]
    rows = re.findall(r"^\| (`/.*?) \| (.+) \|$", section, re.MULTILINE)
    return [(path, verdict) for paths, verdict in rows for path in re.findall(r"`(/.*?)`", paths)]


def test_the_table_lists_each_of_vllms_routes_once():
    assert sorted(path for path, _ in table()) == sorted(vllm_routes())


def test_a_route_is_served_or_the_table_gives_the_reason(gateway_url):
    with httpx.Client(base_url=gateway_url) as http:
        for path, verdict in table():
            if http.get(path).status_code == 404:  # a route that takes only POST says 405
                assert re.fullmatch(r"Left out: .{20,}", verdict), path
            else:
                assert verdict.startswith("Served"), path
