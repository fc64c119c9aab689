"""Triton's generate extension, with its health and metadata routes."""

from importlib.metadata import version
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Response
from pydantic import ConfigDict, Field

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.results import Record
from stokehold_gateway.apis.triton_format import MODEL_VERSION, TritonCall, TritonInputs
from stokehold_gateway.context import Context, ContextDep
from stokehold_gateway.http.body import read_json, work_on_body
from stokehold_gateway.http.openapi import documented
from stokehold_gateway.http.replies import EventStream, JsonResponse, Write
from stokehold_gateway.routes.blocking import BlockingCall
from stokehold_gateway.state import GatewayDep

router = APIRouter(prefix="/v2", tags=["Triton"])

_SWITCHES = [name for name, field in TritonInputs.model_fields.items() if field.annotation == bool | None]
_INPUTS = {"text_input": "BYTES", "sampling_parameters": "BYTES"} | dict.fromkeys(_SWITCHES, "BOOL")
_OUTPUTS = {
    "text_output": "BYTES",
    "finish_reason": "BYTES",
    "cumulative_logprob": "FP32",
    "logprobs": "BYTES",
    "num_input_tokens": "UINT32",
    "num_output_tokens": "UINT32",
}


class TritonRequest(TritonInputs):
    """Any other key, here or in `parameters`, is a sampling parameter."""

    model_config = ConfigDict(extra="allow")

    text_input: str = Field("", min_length=1, description="Required, here or in `parameters`.")
    parameters: dict[str, Any] | None = None


class TritonReply(Record):
    """With `n` above 1, an output is a list."""

    model_name: str
    model_version: str
    id: str | None = None
    text_output: str | list[str]
    finish_reason: str | list[str] | None = None
    logprobs: str | list[str] | None = None
    cumulative_logprob: float | list[float] | None = None
    num_input_tokens: int | None = None
    num_output_tokens: int | list[int] | None = None


class TritonServer(Record):
    name: str
    version: str
    extensions: list[str]


class TritonTensor(Record):
    name: str
    datatype: str
    shape: list[int]


class TritonModel(Record):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TritonTensor]
    outputs: list[TritonTensor]


async def _named_model(model: str, _: ContextDep) -> str:
    name, marker, asked = model.rpartition("/versions/")
    if marker and asked != MODEL_VERSION:
        raise InvalidRequest(f"model {name!r:.100} has no version {asked!r:.20}, only {MODEL_VERSION}")
    return name if marker else model


# A model's name may hold slashes, so one parameter takes both NAME and NAME/versions/1.
ModelName = Annotated[str, Depends(_named_model)]


@router.get("/health/live", response_class=Response)
async def server_live() -> None:
    """200 while this process runs."""


@router.get("/health/ready", response_class=Response)
async def server_ready(gateway: GatewayDep) -> None:
    """200 while jobs can be accepted."""
    await gateway.store.check_ready()


@router.get("")
async def server_metadata(_: ContextDep) -> TritonServer:
    return TritonServer(name="stokehold", version=version("stokehold"), extensions=["generate"])


async def _read(name: str, context: Context) -> tuple[TritonCall, BlockingCall]:
    await context.spend()
    call = await work_on_body(context.request, TritonCall, name, await read_json(context.request))
    return call, BlockingCall(context, name, [call.request], context.job_options())


@router.post("/models/{model:path}/generate", openapi_extra=documented(body=TritonRequest, reply=TritonReply))
async def generate(name: ModelName, context: ContextDep) -> Response:
    """`model` may end in `/versions/1`."""
    call, blocking = await _read(name, context)
    if call.streams:
        raise InvalidRequest("stream is true, and generate gives one reply: use generate_stream")
    _, [result] = await blocking.results()
    return JsonResponse(call.reply(result))


@router.post(
    "/models/{model:path}/generate_stream",
    response_class=Response,
    openapi_extra=documented(body=TritonRequest, events=True),
)
async def generate_stream(name: ModelName, context: ContextDep) -> Response:
    """With `stream` true, an event for each piece of the answer; else one event."""
    call, blocking = await _read(name, context)

    async def whole(_: Write) -> bytes:
        return call.result((await blocking.results())[1][0])

    return blocking.stream(call) if call.streams else EventStream(whole, call.error)


@router.get("/models/{model:path}/ready", response_class=Response)
async def model_ready(name: ModelName, gateway: GatewayDep) -> None:
    """200 once a worker has loaded the model, else 400."""
    models = await gateway.store.survey((await gateway.session.model(name)).name)
    if not any(worker.state in ("ready", "asleep") for model in models for worker in model.workers):
        raise InvalidRequest(f"no worker has loaded model {name}; requests wait until one has")


@router.get("/models/{model:path}")
async def model_metadata(name: ModelName, gateway: GatewayDep) -> TritonModel:
    await gateway.session.model(name)
    return TritonModel(
        name=name,
        versions=[MODEL_VERSION],
        platform="vllm",
        inputs=[TritonTensor(name=key, datatype=kind, shape=[1]) for key, kind in _INPUTS.items()],
        outputs=[TritonTensor(name=key, datatype=kind, shape=[-1]) for key, kind in _OUTPUTS.items()],
    )
