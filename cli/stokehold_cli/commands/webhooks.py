"""The command webhook-secret."""

from typing import Annotated

import typer

from stokehold_core.jobs.errors import InvalidRequest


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
