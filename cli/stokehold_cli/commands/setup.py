"""The commands for setting a fleet up: doctor and webhook-secret."""

from typing import Annotated

import typer

from stokehold_cli.options import Remote
from stokehold_cli.terminal import show, show_json
from stokehold_core.jobs.errors import InvalidRequest


def doctor(
    remote: Remote,
    fleet: Annotated[
        str | None, typer.Argument(metavar="[FLEET]", help="A fleet file, or a model id or folder.")
    ] = None,
    model: Annotated[list[str] | None, typer.Option(help="This machine runs only this model.")] = None,
) -> None:
    """Check Redis, the GPUs, vLLM and a fleet file before anything loads, and say what to change."""
    from stokehold_cli.doctor.checkup import check_all

    findings = []
    for finding in check_all(fleet, model or (), remote.redis_url, remote.data_dir):
        findings.append(finding)
        if not remote.as_json:
            show(f"{finding.level:<8} {finding.subject}: {finding.text}")
    if remote.as_json:
        show_json([finding._asdict() for finding in findings])
    if any(finding.level == "problem" for finding in findings):
        raise typer.Exit(1)


def webhook_secret(tenant: Annotated[str, typer.Argument(metavar="TENANT", help="Its name.")]) -> None:
    """Print the secret that signs a tenant's webhooks, unless the fleet file names another for it."""
    from stokehold_core.settings.webhooks import SECRET_VARIABLE, WebhookSettings, as_secret

    try:
        keys = WebhookSettings().keys_of(tenant)
    except ValueError as error:
        raise InvalidRequest(str(error)) from None
    if not keys:
        raise InvalidRequest(
            f"set {SECRET_VARIABLE} as the fleet has it: each tenant's secret is made from that"
        )
    print(*map(as_secret, keys), sep="\n")
