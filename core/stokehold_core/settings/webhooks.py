"""The `[webhooks]` table of the fleet file. Secrets stay out of the file, in the environment."""

import base64
import binascii
import hmac
import os
import re
from typing import Annotated, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from stokehold_core.allowlist import url_is_listed
from stokehold_core.jobs.status import DEFAULT_TENANT
from stokehold_core.jobs.validation import Strict

SECRET_VARIABLE = "STOKEHOLD_WEBHOOK_SECRET"

_MIN_SECRET_BYTES = 24  # as the Standard Webhooks specification asks
_ABOUT_A_DAY = (1, 5, 30, 120, 600, 1800, 3600, 7200, 14_400, 28_800, 28_800)

Seconds = Annotated[float, Field(gt=0, le=86_400)]


class WebhookSettings(Strict):
    allow: list[str] = Field(default_factory=list)  # URL prefixes
    timeout_seconds: Seconds = 15  # for one try, from connecting to the status line
    retry_seconds: tuple[Seconds, ...] = _ABOUT_A_DAY  # the pause before each further try
    max_pending: PositiveInt = 100_000  # for one receiver
    secrets: dict[str, str] = Field(default_factory=dict)  # a tenant: "env:VARIABLE", which holds its own

    @field_validator("allow")
    @classmethod
    def _urls_only(cls, prefixes: list[str]) -> list[str]:
        for index, prefix in enumerate(prefixes):
            if not url_is_listed(prefix, [prefix]):
                raise ValueError(f"item {index} must be an http or https URL with no login in it")
        return prefixes

    @model_validator(mode="after")
    def _never_unsigned(self) -> Self:
        if self.allow and not signing_keys():
            raise ValueError(
                f"allow needs a secret to sign with: set {SECRET_VARIABLE}=whsec_$(openssl rand -base64 32)"
            )
        for tenant, source in self.secrets.items():
            if not re.fullmatch(r"env:\w+", source):
                raise ValueError(f'secrets.{tenant}: write "env:VARIABLE", so that the file holds no secret')
            if not self.keys_of(tenant):
                raise ValueError(
                    f"tenant {tenant} has its secret in {source.removeprefix('env:')}, which is not set"
                )
        return self

    def keys_of(self, tenant: str) -> list[bytes]:
        """The keys that sign a tenant's webhooks. One that can verify a message can also forge it."""
        if tenant in self.secrets:
            return signing_keys(self.secrets[tenant].removeprefix("env:"))
        if tenant == DEFAULT_TENANT:
            return signing_keys()
        return [hmac.digest(key, f"stokehold tenant {tenant}".encode(), "sha256") for key in signing_keys()]


def as_secret(key: bytes) -> str:
    return f"whsec_{base64.b64encode(key).decode()}"


def signing_keys(variable: str = SECRET_VARIABLE) -> list[bytes]:
    """Several, separated by spaces, while a secret is rotated."""
    secrets = os.environ.get(variable, "").split()
    rule = f"{variable} must be whsec_ and then at least {_MIN_SECRET_BYTES} bytes in base64"
    try:
        keys = [base64.b64decode(secret.removeprefix("whsec_"), validate=True) for secret in secrets]
    except binascii.Error:
        raise ValueError(rule) from None
    if any(len(key) < _MIN_SECRET_BYTES for key in keys):
        raise ValueError(rule)
    return keys
