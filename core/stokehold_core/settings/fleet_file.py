"""A fleet together with the file that it came from, so that a running process can read that again."""

import hashlib
import hmac
import json
import os
import secrets
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.validation import validated
from stokehold_core.processes.embedded import write_private
from stokehold_core.settings.fleet import Fleet, load_fleet
from stokehold_core.settings.gateway import TenantSettings

# Set by a parent that restarts its child. It names the file in which the child keeps what it last applied.
APPLIED_VARIABLE = "STOKEHOLD_APPLIED_FLEET"
KEY_VARIABLE = "STOKEHOLD_FLEET_KEY"  # lets supervisors with no file join the one that has it
PROPOSAL_FILE = "proposed-fleet"  # in the data folder while `apply` runs: the path of another fleet file


class FleetFile(BaseModel, frozen=True):
    source: str  # an absolute path, or a model id
    version: str  # equal for equal files
    fleet: Fleet
    digest: str = ""  # in hex, of a file. It is the secret behind `proof`

    @classmethod
    def read(cls, source: str) -> Self:
        digest, fleet = file_digest(source), load_fleet(source)
        if digest != file_digest(source):
            raise InvalidRequest(f"{source}: it changed while it was being read")
        path = Path(os.path.expanduser(source))
        version = hashlib.sha256(digest or os.fsencode(source)).hexdigest()[:12]
        source = str(path.absolute()) if path.exists() else source
        return cls(source=source, version=version, fleet=fleet, digest=(digest or b"").hex())

    @classmethod
    def at_start(cls, source: str) -> Self:
        """A process that was restarted goes on with the fleet that it had."""
        applied = Path(os.environ.get(APPLIED_VARIABLE, ""))
        if applied.is_file():
            return validated(cls, json.loads(applied.read_bytes()))._without_revoked_keys()
        file = cls.read(source)
        file.keep_for_restart()
        return file

    def with_tenants(self, tenants: dict[str, TenantSettings]) -> Self:
        gateway = self.fleet.gateway.model_copy(update={"tenants": tenants})
        return self.model_copy(update={"fleet": self.fleet.model_copy(update={"gateway": gateway})})

    def _without_revoked_keys(self) -> Self:
        """The last change may not have been written down, so a key must also be in the file as it is now."""
        try:
            listed = load_fleet(self.source).gateway.tenants
        except InvalidRequest:
            return self
        tenants = {}
        for name, tenant in self.fleet.gateway.tenants.items():
            now = listed.get(name, TenantSettings())
            # One that nobody holds takes its place, since a gateway with no keys asks for none.
            keys = [key if key in now.keys else f"sha256:{secrets.token_hex(32)}" for key in tenant.keys]
            tenants[name] = tenant.model_copy(
                update={"keys": keys, "operator": tenant.operator and now.operator}
            )
        return self.with_tenants(tenants)

    def keep_for_restart(self) -> None:
        """Or a crash would bring back a removed model, or a revoked key."""
        if path := os.environ.get(APPLIED_VARIABLE):
            write_private(Path(path), self.model_dump_json())


def file_digest(source: str) -> bytes | None:
    """None for whatever is not a file that can be read."""
    path = Path(os.path.expanduser(source))
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError:
        return None


def proof(digest: bytes, action: str, challenge: str) -> str:
    """Only someone who has the file can make this, and it is good for one action of one process."""
    return hmac.new(digest, f"{action} {challenge}".encode(), "sha256").hexdigest()
