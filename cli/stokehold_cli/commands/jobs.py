"""One job from the shell: generate, embed and pool."""

from dataclasses import dataclass
from typing import Annotated, Any

import typer

from stokehold_cli.inputs import fields_of, generate_input, metadata_of, pool_input, text_of
from stokehold_cli.options import Priority, Remote, Timeout

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A model's name or alias.")]
Texts = Annotated[list[str], typer.Argument(metavar="INPUT...", help="Texts; - reads one from stdin.")]
Params = Annotated[str | None, typer.Option(metavar="JSON", help="Parameters, as a JSON object.")]
Pairs = Annotated[
    list[str] | None,
    typer.Option("--param", "-p", metavar="NAME=VALUE", help="One parameter, over --params."),
]
Deadline = Annotated[float | None, typer.Option(metavar="SECONDS", help="The job expires after this long.")]
Detach = Annotated[bool, typer.Option("--detach", "-d", help="Print the job's id and do not wait.")]
Tenant = Annotated[str | None, typer.Option(help="Whose share and usage this counts against.")]


@dataclass(kw_only=True)
class Submit(Remote):
    params: Params = None
    param: Pairs = None
    priority: Annotated[Priority, typer.Option(help="Who goes first.")] = "normal"
    deadline: Deadline = None
    tenant: Tenant = None
    idempotency_key: Annotated[str | None, typer.Option(help="A repeat of it gives the first job.")] = None
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Start a new job if that key's job did not succeed.")
    ] = False
    metadata: Annotated[str | None, typer.Option(metavar="JSON", help="The job's status repeats it.")] = None
    detach: Detach = False
    timeout: Timeout = None

    def send(self, kind: str, *arguments: Any, streamed: bool = False, **more: Any) -> None:
        from stokehold_cli.answers import deliver

        names = ("priority", "deadline", "tenant", "idempotency_key", "retry_failed")
        options = {name: getattr(self, name) for name in names} | {"metadata": metadata_of(self.metadata)}
        job = getattr(self.client(), kind)(*arguments, **options, **more)
        deliver(job, detach=self.detach, timeout=self.timeout, as_json=self.as_json, streamed=streamed)


def generate(
    model: Model,
    input: Annotated[str, typer.Argument(metavar="INPUT", help="The prompt; - reads it from stdin.")],
    chat: Annotated[bool, typer.Option("--chat", help="Send INPUT as a user's message.")] = False,
    system: Annotated[str | None, typer.Option(help="A system message. Implies --chat.")] = None,
    messages: Annotated[bool, typer.Option("--messages", help="INPUT is a JSON list of messages.")] = False,
    stream: Annotated[bool, typer.Option("--stream", help="Print the answer as it is written.")] = False,
    max_tokens: Annotated[int | None, typer.Option(help="The longest answer.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 always takes the likeliest token.")] = None,
    *,
    submit: Submit,
) -> None:
    """Complete a prompt or a conversation."""
    from stokehold_core.jobs.params import GenerateParams

    fields = fields_of(submit.param, max_tokens=max_tokens, temperature=temperature, stream=stream or None)
    joined = GenerateParams.join(submit.params, fields)
    prompt = generate_input(input, chat=chat, system=system, messages=messages)
    # Several choices would be interleaved on a terminal, so they are printed whole.
    streamed = bool(joined.stream) and (submit.as_json or (joined.n or 1) == 1)
    submit.send("generate", model, prompt, joined, streamed=streamed)


def embed(model: Model, input: Texts, submit: Submit) -> None:
    """Print a vector for each text."""
    from stokehold_core.jobs.params import EmbedParams

    texts = [text_of(text) for text in input]
    joined = EmbedParams.join(submit.params, fields_of(submit.param))
    submit.send("embed", model, texts, joined)


def pool(
    model: Model,
    input: Texts,
    task: Annotated[
        str | None,
        typer.Option(help="classify, score, rerank, embed, token_embed, token_classify or plugin."),
    ] = None,
    query: Annotated[str | None, typer.Option(help="Score or rerank the texts against this.")] = None,
    *,
    submit: Submit,
) -> None:
    """Classify, score or rerank texts, or give a plugin one JSON object."""
    from stokehold_core.jobs.params import PoolParams

    data = pool_input(input, query=query, task=task)
    joined = PoolParams.join(submit.params, fields_of(submit.param))
    submit.send("pool", model, data, joined, task=task)
