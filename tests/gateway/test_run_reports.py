"""Whatever a tenant says of its bulk run, the page, the metrics and the autoscaler stay right."""

import re

import pytest

from tests.gateway.support import bearer
from tests.support import eventually

RUN = {"id": "reported", "name": "out", "model": "chat", "tenant": "acme", "started_at": 1}


def report(keyed, key="zenith-key", rows_left=None, **fields):
    body = {"run": RUN | fields, "rows_left": rows_left or {}}
    return keyed.post("/v1/client/report_run", json=body, headers=bearer(key))


def read(keyed, path):
    return keyed.get(path, headers=bearer("operator-key")).raise_for_status()


def rows_left(keyed):
    return float(re.search(r'stokehold_bulk_rows_left{model="chat"} (\S+)', read(keyed, "/metrics").text)[1])


@pytest.mark.parametrize("field", ["rows_per_second", "started_at", "total", "ok", "failed"])
def test_no_number_breaks_what_the_operator_reads(keyed, field):
    for value in ("inf", "-inf", "nan", -1, 2**64, 1e308):
        assert report(keyed, **{field: value}).status_code == (200 if field == "rows_per_second" else 400)
        read(keyed, "/fleet/overview")
    read(keyed, "/metrics")


def test_long_texts_are_cut(keyed):
    report(keyed, **dict.fromkeys(("name", "model", "cause", "tenant"), "x" * 10**5)).raise_for_status()
    assert "x" * 501 not in read(keyed, "/fleet/overview").text


def test_many_runs_from_the_future_crowd_no_other_tenant_off_the_page(keyed):
    report(keyed, "acme-new", state="finished", name="of acme").raise_for_status()
    for number in range(6):
        report(keyed, id=str(number), started_at=10**10).raise_for_status()
    overview = read(keyed, "/fleet/overview?rows=5").json()
    assert "acme" in [item["tenant"] for item in overview["work"]]
    assert (len(overview["work"]), overview["more_work"] >= 2) == (5, True)


def test_rows_left_count_for_an_hour_of_the_work_that_workers_have_seen(keyed):
    claim = {"chat": 10**12}
    report(keyed, rows_left=claim).raise_for_status()
    assert rows_left(keyed) == 0

    arguments = {"of": "embed", "input": ["a", "b", ""]}
    task = {"nonce": "rows", "model": "chat", "kind": "rows", "priority": "bulk", "arguments": arguments}
    body = {"jobs": [task | {"run": RUN["id"]}], "watcher": "w"}
    keyed.post("/v1/client/submit", json=body, headers=bearer("zenith-key")).raise_for_status()
    assert eventually(lambda: report(keyed, rows_left=claim) and rows_left(keyed)) == 2 * 60
    report(keyed, rows_left={"chat": 7})
    assert rows_left(keyed) == 7

    report(keyed, "operator-key", rows_left={"chat": 1000})
    assert rows_left(keyed) == 1007
    for key in ("operator-key", "zenith-key"):
        report(keyed, key, state="stopped", rows_left=claim)
    assert rows_left(keyed) == 0
