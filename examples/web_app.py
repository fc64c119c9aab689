"""A web app that takes slow model work now and hands out the answer later. It keeps no state of its own.

stokehold up examples/fleet.toml
uvicorn --app-dir examples web_app:app --port 8080
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import Body, FastAPI, Header, Request
from fastapi.responses import JSONResponse

from stokehold import AsyncClient, InvalidRequest, QueueFull, StokeholdError, UnknownJob


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, AsyncClient]]:
    async with AsyncClient() as client:
        yield {"fleet": client}


app = FastAPI(lifespan=lifespan)


@app.post("/summaries", status_code=202)
async def summarise(
    request: Request,
    text: Annotated[str, Body(embed=True)],
    idempotency_key: Annotated[str | None, Header()] = None,
) -> dict[str, str]:
    """Once this answers, the job survives a restart of this app, a worker or Redis."""
    conversation = [{"role": "user", "content": f"Summarise in one sentence: {text}"}]
    job = await request.state.fleet.generate(
        "chat", conversation, max_tokens=60, deadline=600, idempotency_key=idempotency_key
    )
    return {"id": job.id}


@app.get("/summaries/{job_id}")
async def collect(request: Request, job_id: str) -> dict[str, Any]:
    job = request.state.fleet.job(job_id)
    status = await job.status()
    if status.state == "succeeded":
        return {"state": status.state, "summary": (await job.result()).text}
    return {"state": status.state, "why": status.error.message if status.error else status.reason}


@app.exception_handler(StokeholdError)
async def refuse(_: Request, error: StokeholdError) -> JSONResponse:
    statuses = {InvalidRequest: 400, UnknownJob: 404, QueueFull: 429}
    return JSONResponse({"error": str(error)}, statuses.get(type(error), 503))
