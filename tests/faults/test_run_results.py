"""A run's large results stay out of Redis's file, since the run can ask for them again."""

import pyarrow.parquet as pq

from stokehold.direct import RedisSession
from tests.support import fake_model, runs

TEXTS = [f"text {number}" for number in range(512)]


def test_a_runs_vectors_are_not_written_to_the_append_only_file(supervise, client, redis_server, tmp_path):
    def written():
        return sum(file.stat().st_size for file in redis_server.folder.rglob("*.aof"))

    supervise(m=fake_model({"dimensions": 1024}))
    assert client.run(TEXTS, tmp_path / "out", model="m", task="embed", batch_size=128).ok == 512
    assert written() < 512 * 1024
    assert len(client.embed("m", TEXTS).result().vectors) == 512  # a job's own result must last
    assert written() > 512 * 4096


def test_a_run_asks_again_for_what_a_restart_lost(supervise, client, redis_server, tmp_path, monkeypatch):
    read, lost = RedisSession.snapshot, []

    async def restart_before_the_first_result(session, job_id, **options):
        snapshot = await read(session, job_id, **options)
        if snapshot.outcome and not lost:
            lost.append(job_id)
            redis_server.stop()
            redis_server.start()
            return await read(session, job_id, **options)
        return snapshot

    monkeypatch.setattr(RedisSession, "snapshot", restart_before_the_first_result)
    supervise(m=fake_model({"dimensions": 1024, "run_log": str(tmp_path / "runs")}))
    assert client.run(TEXTS, tmp_path / "out", model="m", task="embed", batch_size=512).ok == 512
    assert lost and sorted(pq.read_table(tmp_path / "out")["row"].to_pylist()) == [*range(1, 513)]
    assert len(runs(tmp_path / "runs")) == 2
    assert "CRITICAL" not in redis_server.log()
