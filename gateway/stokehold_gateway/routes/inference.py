"""The inference routes that take JSON: OpenAI's, vLLM's, Anthropic's and Cohere's."""

from fastapi import APIRouter, Request, Response

from stokehold.openai_format.call import Route, model_in
from stokehold_gateway.apis import JSON_ROUTES
from stokehold_gateway.context import Context
from stokehold_gateway.http.body import read_json, work_on_body
from stokehold_gateway.http.replies import Endpoint, listing_response
from stokehold_gateway.routes.blocking import BlockingCall
from stokehold_gateway.routes.descriptions import describe_route

router = APIRouter(tags=["Inference"])


def _endpoint(route: Route) -> Endpoint:
    async def infer(request: Request) -> Response:
        context = Context(request)
        await context.spend()
        body, adapters = await read_json(request), context.gateway.adapters
        name = model_in(body, context.gateway.only_model)
        if name in adapters:
            body["lora"] = name
        model = await context.session.model(adapters.get(name, name))
        call = await work_on_body(request, route.parse, body, name, model.allow_extra)
        jobs = BlockingCall(context, model.name, call.requests, context.job_options(priority=call.priority))
        if call.streams and route.encoder:
            return jobs.stream(route.encoder(call))
        id, results = await jobs.results()
        return listing_response(request.scope, route.render(call, id, *results))

    return infer


ENDPOINTS = {path: _endpoint(route) for path, route in JSON_ROUTES.items()}

for _path, _route in JSON_ROUTES.items():
    router.add_api_route(
        _path,
        ENDPOINTS[_path],
        methods=["POST"],
        operation_id=_path[1:].replace("/", "_"),
        openapi_extra=describe_route(_route),
    )
