"""/docs and /openapi.json. They need no internet, and their examples name a model of this fleet."""

from contextlib import suppress
from functools import lru_cache
from importlib.resources import files

import orjson
from fastapi import FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.staticfiles import StaticFiles

from stokehold_core.jobs.errors import Unavailable
from stokehold_gateway.http.openapi import describe
from stokehold_gateway.state import Gateway, GatewayDep

# Which kind of job each request is, by the name of its shape.
_KINDS = {
    "generate": (
        *("ChatRequest", "CompletionRequest", "ResponseRequest", "JobRequest"),
        *("MessageRequest", "CountRequest", "TokenizeRequest", "DetokenizeRequest"),
    ),
    "embed": ("EmbeddingsRequest", "EmbedRequest"),
    "pool": ("PoolingRequest", "ClassifyRequest", "ScoreRequest", "RerankRequest", "CohereRerankRequest"),
}


def add_docs(app: FastAPI) -> None:
    app.mount("/docs/assets", StaticFiles(directory=str(files("fastapi_offline") / "static")))
    app.add_api_route("/docs", _page, include_in_schema=False)
    app.add_api_route("/openapi.json", _openapi, include_in_schema=False)


async def _page() -> Response:
    return get_swagger_ui_html(
        title="Stokehold",
        openapi_url="openapi.json",
        swagger_js_url="docs/assets/swagger-ui-bundle.js",
        swagger_css_url="docs/assets/swagger-ui.css",
        swagger_favicon_url="docs/assets/favicon.png",
        swagger_ui_parameters={"validatorUrl": None},
    )


async def _openapi(request: Request, gateway: GatewayDep) -> Response:
    return Response(_document(request.app, **await _example_models(gateway)), media_type="application/json")


async def _example_models(gateway: Gateway) -> dict[str, str]:
    """A model for each kind of job. Only a model that has been loaded is known to do a kind."""
    kinds = {}
    with suppress(Unavailable):
        kinds = {model.name: model.engine.kinds for model in await gateway.store.survey() if model.engine}
    # Every embedding model pools too, so a model that does nothing else is the better example of that.
    specialists_first = sorted(kinds, key=lambda name: len(kinds[name]))
    fallback = next(iter(gateway.fleet.models or kinds), "MODEL")
    return {
        kind: next((name for name in specialists_first if kind in kinds[name]), fallback) for kind in _KINDS
    }


@lru_cache(maxsize=1)
def _document(app: FastAPI, **models: str) -> bytes:
    document = describe(app, has_keys=bool(app.state.keys))
    for kind, shapes in _KINDS.items():
        for shape in shapes:
            schema = document["components"]["schemas"][shape]
            schema["examples"] = [example | {"model": models[kind]} for example in schema["examples"]]
    for operations in document["paths"].values():
        for operation in operations.values():
            for parameter in operation.get("parameters", ()):
                if parameter["name"] == "model":
                    parameter["example"] = models["generate"]
    return orjson.dumps(document)
