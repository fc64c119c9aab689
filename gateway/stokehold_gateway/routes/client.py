"""/v1/client, for our client and the fleet page. A body holds a call's arguments, and a reply its value."""

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import ValidationError, validate_call

from stokehold.remote.connection import PREFIX
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.validation import describe
from stokehold_core.json_codec import dump_models
from stokehold_gateway.auth import page_operator_of
from stokehold_gateway.calls import fleet, jobs
from stokehold_gateway.context import Context
from stokehold_gateway.http.body import read_json
from stokehold_gateway.http.replies import Endpoint

_Call = Callable[..., Awaitable[Any]]

_FOR_ANY_KEY: list[_Call] = [
    *(jobs.submit, jobs.replay, jobs.read, jobs.listen, jobs.status, jobs.cancel, jobs.forget),
    *(jobs.acknowledge, jobs.jobs, jobs.cancel_jobs, jobs.failed),
    *(fleet.models, fleet.survey, fleet.report_run),
]
_FOR_OPERATORS: list[_Call] = [
    *(fleet.usage, fleet.unowned_queues, fleet.risks, fleet.runs, fleet.obstacle),
    *(fleet.set_paused, fleet.remove, fleet.cancel_batch),
]


def _endpoint(call: _Call) -> Endpoint:
    checked = validate_call(config={"arbitrary_types_allowed": True, "defer_build": True})(call)

    async def answer(request: Request) -> Response:
        context = Context(request)
        context.refuse_other_sites()
        if call in _FOR_OPERATORS:
            await page_operator_of(request)
        try:
            reply = await checked(context, **await read_json(request))
        except ValidationError as error:
            raise InvalidRequest(describe(error)) from None
        if isinstance(reply, Response):
            return reply
        return Response(dump_models(reply), media_type="application/json")

    return answer


ENDPOINTS = {f"{PREFIX}/{call.__name__}": _endpoint(call) for call in _FOR_ANY_KEY + _FOR_OPERATORS}

router = APIRouter(include_in_schema=False)  # other programs use /v1/jobs
for _path, _answer in ENDPOINTS.items():
    router.add_api_route(_path, _answer, methods=["POST"])
