"""A key that `apply` has revoked stays revoked, whatever fails."""

import resource

import pytest

from stokehold.local import write_fleet
from stokehold_core.settings.fleet_file import APPLIED_VARIABLE
from stokehold_gateway.local import LocalGateway
from tests.cli.test_apply import models_for, tenants
from tests.supervisor.live import processes
from tests.support import eventually, fake_model


@pytest.mark.parametrize("left", [{"ops": "kept"}, {}], ids=["one of two", "the last"])
def test_a_restart_after_a_revocation_on_a_full_disk_refuses_the_key(stokehold, redis_server, tmp_path, left):
    def start(**keys):
        env = {APPLIED_VARIABLE: str(tmp_path / "applied.json")}  # as `up` sets it
        return LocalGateway(
            redis_server.url, {"gateway": tenants(**keys)}, tmp_path, env=env
        ).wait_until_ready()

    def apply():
        return stokehold("apply", tmp_path / "gateway.json", "--yes", "--redis-url", redis_server.url)

    def allow_files_of(size):
        resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    with start(acme="old", **left) as gateway:
        eventually(lambda: processes(redis_server.url))
        allow_files_of(0)
        write_fleet({"gateway": tenants(**left)}, tmp_path / "gateway.json")
        failed = apply()
        assert (failed.code, "a restart would undo it" in failed.err) == (1, True)
        if left:
            assert (models_for(gateway.url, "old"), models_for(gateway.url, "kept")) == (None, [])
            allow_files_of(resource.RLIM_INFINITY)
            assert "write down its fleet" in apply().out
            assert apply().out == "nothing to change\n"
    with start(**left) as gateway:
        assert models_for(gateway.url, "old") is None


def test_keys_change_before_a_roll_and_stay_changed_when_it_fails(
    supervise, stokehold, redis_server, tmp_path
):
    supervisor = supervise(chat=fake_model(), tables={"gateway": tenants(acme="old")})
    with LocalGateway(
        redis_server.url, {"models": {"chat": fake_model()}, "gateway": tenants(acme="old")}, tmp_path
    ) as gateway:
        gateway.wait_until_ready()
        eventually(lambda: len(processes(redis_server.url)) == 2)
        broken = {"models": {"chat": fake_model({"dimenshuns": 4})}, "gateway": tenants(acme="new")}
        for file in (supervisor.fleet_file, tmp_path / "gateway.json"):
            write_fleet(broken, file)
        failed = stokehold("apply", file, "--yes", "--redis-url", redis_server.url)
        assert (failed.code, "has the new keys" in failed.out, "cannot start" in failed.err) == (
            1,
            True,
            True,
        )
        assert (models_for(gateway.url, "old"), models_for(gateway.url, "new")) == (None, ["chat"])
