from tests.support import fake_model


def test_a_job_runs_and_sigterm_ends_the_supervisor(supervise, client):
    supervisor = supervise(chat=fake_model())
    assert client.generate("chat", "hello there").result(timeout=60).text == " hello there"
    supervisor.stop()
    assert supervisor.process.returncode == 0, supervisor.log()
