"""The OpenAPI document is true: schemathesis makes requests from it, and checks the replies against it."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from playwright.sync_api import sync_playwright
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from stokehold_gateway.apis import JSON_ROUTES
from tests.gateway.support import bearer
from tests.support import PATIENCE
from tests.tools import tool

CHECKS = [not_a_server_error, status_code_conformance, content_type_conformance, response_schema_conformance]
KEY = bearer("operator-key")


@pytest.fixture(scope="module")
def api(keyed_gateway):
    api = schemathesis.openapi.from_url(f"{keyed_gateway.url}/openapi.json")
    api.validate()
    return api


def checked(case):
    return case.call_and_validate(checks=CHECKS, headers=KEY, timeout=PATIENCE)


def outline(value):
    """The keys of a JSON value, at every depth. FastAPI leaves null fields out of its examples."""
    if isinstance(value, dict):
        return {key: outline(item) for key, item in value.items() if item is not None}
    return outline(value[0]) if isinstance(value, list) and value else None


def test_each_documented_example_works_and_its_reply_has_the_documented_shape(api):
    shapes = api.raw_schema["components"]["schemas"]
    triton = ("/v2/models/{model}/generate", "/v2/models/{model}/generate_stream")
    for path in (*JSON_ROUTES, "/v1/jobs", *triton):
        content = api.raw_schema["paths"][path]["post"]["requestBody"]["content"]["application/json"]
        [example] = shapes[content["schema"]["$ref"].rpartition("/")[2]]["examples"]
        operation = api.raw_schema["paths"][path]["post"]
        in_path = {parameter["name"]: parameter["example"] for parameter in operation.get("parameters", ())}
        reply = checked(api[path]["POST"].Case(path_parameters=in_path, body=example))
        assert reply.status_code in (200, 202), path
        if path in JSON_ROUTES:
            documented = operation["responses"]["200"]["content"]["application/json"]["example"]
            assert outline(reply.json()) == outline(documented), path


@pytest.mark.parametrize("kind", ["generate", "embed", "pool"])
def test_a_job_has_the_documented_shape(api, keyed, kind):
    job = keyed.post("/v1/jobs", json={"model": "chat", "kind": kind, "input": "a"}, headers=KEY).json()
    assert checked(api["/v1/jobs/{id}"]["GET"].Case(path_parameters=job, query={"wait": 60})).json()["result"]
    assert checked(api["/v1/jobs/{id}/stream"]["GET"].Case(path_parameters=job)).status_code == 200


def test_generated_requests_get_documented_replies(api):
    statuses = set()
    for operation in (found.ok() for found in api.get_all_operations()):

        @settings(max_examples=8, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
        @given(case=operation.as_strategy())
        def check(case):
            if "model" in (case.path_parameters or {}):
                case.path_parameters["model"] = "chat"
            elif isinstance(case.body, dict) and case.path in (*JSON_ROUTES, "/v1/jobs"):
                case.body["model"] = "chat"
            # The fake engine would dutifully write two billion tokens.
            for key in ("max_tokens", "max_completion_tokens", "max_output_tokens"):
                if isinstance(case.body, dict) and case.body.get(key):
                    case.body[key] = 3
            statuses.add(checked(case).status_code)

        check()
    assert statuses >= {200, 400, 404}


@pytest.mark.slow
def test_the_docs_page_needs_only_the_gateway_and_its_example_can_be_run(gateway):
    elsewhere = []

    def only_the_gateway(route):
        if route.request.url.startswith(f"{gateway.url}/"):
            route.continue_()
        else:
            elsewhere.append(route.request.url)
            route.abort()

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(
            executable_path=tool("chromium", "chromium-browser", "google-chrome")
        ).new_page()
        page.set_default_timeout(PATIENCE * 1000)
        page.route("**/*", only_the_gateway)
        page.goto(f"{gateway.url}/docs")
        page.get_by_text("Continue a conversation", exact=True).click()
        page.get_by_role("button", name="Try it out").click()
        with page.expect_response("**/v1/chat/completions") as sent:
            page.get_by_role("button", name="Execute").click()
        assert sent.value.json()["choices"][0]["message"]["content"] == " Hello"
    assert not elsewhere
