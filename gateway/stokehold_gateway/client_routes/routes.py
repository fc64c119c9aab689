"""Makes a route of each call. Its body holds the call's arguments, and its reply what the call returns."""

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import ValidationError, validate_call
from pydantic_core import to_json

from stokehold.remote.connection import PREFIX
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.validation import describe
from stokehold_gateway.auth import caller_of, page_operator_of
from stokehold_gateway.client_routes import fleet, jobs, submits
from stokehold_gateway.client_routes.call import Call
from stokehold_gateway.http.body import read_json
from stokehold_gateway.http.fast_path import Endpoint
from stokehold_gateway.http.sites import refuse_other_sites
from stokehold_gateway.state import gateway_of

_Handler = Callable[..., Awaitable[Any]]

_FOR_ANY_KEY: list[_Handler] = [
    *(submits.submit, submits.replay),
    *(jobs.read, jobs.listen, jobs.status, jobs.cancel, jobs.forget),
    *(jobs.jobs, jobs.cancel_jobs, jobs.failed),
    *(fleet.models, fleet.survey, fleet.report_run),
]
_FOR_OPERATORS: list[_Handler] = [
    fleet.usage,
    fleet.unowned_queues,
    fleet.risks,
    fleet.runs,
    fleet.set_paused,
    fleet.remove,
]


def _endpoint(handler: _Handler) -> Endpoint:
    identify = page_operator_of if handler in _FOR_OPERATORS else caller_of
    checked = validate_call(config={"arbitrary_types_allowed": True, "defer_build": True})(handler)

    async def answer(request: Request) -> Response:
        await refuse_other_sites(request)
        call = Call(await gateway_of(request), await identify(request), request)
        try:
            reply = await checked(call, **await read_json(request))
        except ValidationError as error:
            raise InvalidRequest(describe(error)) from None
        return (
            reply if isinstance(reply, Response) else Response(to_json(reply), media_type="application/json")
        )

    return answer


ENDPOINTS = {f"{PREFIX}/{handler.__name__}": _endpoint(handler) for handler in _FOR_ANY_KEY + _FOR_OPERATORS}

router = APIRouter(include_in_schema=False)  # other programs use /v1/jobs
for _path, _answer in ENDPOINTS.items():
    router.add_api_route(_path, _answer, methods=["POST"])
