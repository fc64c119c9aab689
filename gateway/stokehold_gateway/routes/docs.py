"""/docs and /openapi.json. They need no internet, and their examples name a model of this fleet."""

from contextlib import suppress
from importlib.resources import files

import orjson
from fastapi import FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.staticfiles import StaticFiles

from stokehold_core.jobs.errors import Unavailable
from stokehold_gateway.http.openapi import EXAMPLE_MODELS, describe
from stokehold_gateway.state import GatewayDep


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
    document, kinds = describe(request.app, has_keys=bool(request.app.state.keys)), {}
    with suppress(Unavailable):  # only a model that has been loaded is known to do a kind
        kinds = {model.name: model.engine.kinds for model in await gateway.store.survey() if model.engine}
    # Every embedding model pools too, so a model that does nothing else is the better example of that.
    specialists_first = sorted(kinds, key=lambda name: len(kinds[name]))
    fallback = next(iter(gateway.fleet.models or kinds), "MODEL")
    for kind, placeholder in EXAMPLE_MODELS.items():
        model = next((name for name in specialists_first if kind in kinds[name]), fallback)
        document = document.replace(orjson.dumps(placeholder), orjson.dumps(model))
    return Response(document, media_type="application/json")
