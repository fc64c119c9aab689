"""The order in which rows are sent. The fake engine answers with its prompt, so each answer shows its row."""

import asyncio
import errno
import random
import threading
from itertools import count, groupby

import numpy as np
import pyarrow as pa
import pytest

from stokehold import StokeholdError
from stokehold.bulk.row_file import RowFile
from stokehold.bulk.sending import planner, prefixes
from stokehold.bulk.sending.dispatch import Dispatcher
from stokehold.bulk.sending.rows import Rows, Target
from stokehold.bulk.sending.window import Window
from tests.bulk.command import command
from tests.bulk.files import column, jsonl, parquet, records
from tests.support import PATIENCE, eventually

GENERATE = {"model": "m", "task": "generate", "chat": False}
PREAMBLE = "x" * 1000


def document(number):
    return random.Random(number).randbytes(400).hex()


def shuffled(documents, questions=3):
    prompts = [f"{document(number)} q{asked}" for number in range(documents) for asked in range(questions)]
    random.Random(0).shuffle(prompts)
    return prompts


@pytest.fixture(params=["in memory", "on disk"])
def sorts(request, monkeypatch):
    if request.param == "on disk":
        monkeypatch.setattr(planner, "MEMORY_ROWS", 20)


def computed(tasks):
    """The documents that engines would compute, if they remembered nothing beyond the row before."""
    return sum(len(list(groupby(str(prompt).rsplit(" ", 1)[0] for prompt in task))) for task in tasks)


def scratch_folders(folder):
    return list(folder.rglob("*.scratch"))


@pytest.mark.parametrize("name", ["out", "out.jsonl"])
def test_a_documents_rows_run_together_across_files_and_give_the_same_output(
    fleet, sent, sorts, tmp_path, name
):
    for file in range(3):
        parquet(
            tmp_path / "in" / f"{file}.parquet",
            prompt=[*(f"{PREAMBLE} {document(number)} q{file}" for number in range(30)), None],
            tag=pa.array([f"file {file}"] * 31).dictionary_encode(),
            sampling_params=[{"max_tokens": 3 + number % 4} if number % 5 else None for number in range(31)],
        )
    summary = fleet.client.run(tmp_path / "in", tmp_path / name, keep="tag", **GENERATE)
    assert (summary.ok, summary.failed, computed(sent)) == (90, 3, 30)
    sent.clear()
    fleet.client.run(tmp_path / "in", tmp_path / f"plain-{name}", keep="tag", group_window=0, **GENERATE)
    assert computed(sent) == 90
    assert records(tmp_path / name) == records(tmp_path / f"plain-{name}")
    assert not scratch_folders(tmp_path)


def test_batch_lines_of_several_routes_are_sorted_too(fleet, sent, sorts, tmp_path):
    prompts = shuffled(20)
    bodies = [("/v1/completions", {"prompt": prompt}) for prompt in prompts] + [
        ("/v1/embeddings", {"input": "a"})
    ]
    bodies += [("/v1/chat/completions", {"messages": [{"role": "user", "content": p}]}) for p in prompts]
    lines = [{"custom_id": str(n), "url": url, "body": body} for n, (url, body) in enumerate(bodies)]
    fleet.client.run(jsonl(tmp_path / "a.jsonl", *lines), tmp_path / "out.jsonl", model="m")
    assert computed(sent) == 20 + 1 + 20
    assert column(tmp_path / "out.jsonl", "custom_id") == [line["custom_id"] for line in lines]
    replies = [response["body"] for response in column(tmp_path / "out.jsonl", "response")]
    assert [reply["choices"][0]["text"].strip() for reply in replies[:60]] == prompts
    assert [reply["choices"][0]["message"]["content"].strip() for reply in replies[61:]] == prompts


def test_a_limit_takes_the_first_rows_and_the_rest_are_sorted_on_resuming(fleet, sent, sorts, tmp_path):
    prompts, output = shuffled(40), tmp_path / "out"
    source = parquet(tmp_path / "a.parquet", prompt=prompts)
    fleet.client.run(source, output, limit=50, **GENERATE)
    assert [text.strip() for text in column(output, "text")] == prompts[:50]
    sent.clear()
    (tmp_path / "out.run" / "left-by-a-kill.scratch" / "spill").mkdir(parents=True)
    assert fleet.client.run(source, output, **GENERATE).resumed == 50
    assert computed(sent) == len({prompt.split()[0] for prompt in prompts[50:]})
    assert [text.strip() for text in column(output, "text")] == prompts
    assert not scratch_folders(tmp_path)


def test_an_update_sorts_the_rows_that_it_runs(fleet, sent, sorts, tmp_path):
    prompts, output = shuffled(30, questions=4), tmp_path / "out"
    old = [prompt for prompt in prompts if prompt.endswith("q0")]
    fleet.client.run(parquet(tmp_path / "a.parquet", prompt=old), output, **GENERATE)
    sent.clear()
    summary = fleet.client.run(
        parquet(tmp_path / "a.parquet", prompt=prompts), output, update=True, **GENERATE
    )
    assert (summary.resumed, sum(map(len, sent)), computed(sent)) == (30, 90, 30)
    assert [text.strip() for text in column(output, "text")] == prompts


@pytest.mark.parametrize("preamble", ["", PREAMBLE])
def test_rows_that_share_nothing_but_a_preamble_go_in_order_and_use_no_disk(
    fleet, sent, tmp_path, monkeypatch, preamble
):
    monkeypatch.setattr(planner, "MEMORY_ROWS", 20)
    monkeypatch.delattr(planner, "sort_on_disk")
    prompts = [f"{preamble} {document(number)}" for number in range(100)]
    fleet.client.run(parquet(tmp_path / "a.parquet", prompt=prompts), tmp_path / "out", **GENERATE)
    assert [prompt for task in sent for prompt in task] == prompts


@pytest.mark.parametrize("kind", ["files", "table"])
def test_the_first_rows_run_while_the_rest_is_searched_for_their_prefixes(
    fleet, sent, tmp_path, monkeypatch, kind
):
    """The first batch shares nothing. The search is held up until rows have been sent."""
    monkeypatch.setattr("stokehold.bulk.builder._QUICK_ROWS", 100)
    has_sent, look_ahead, answer = threading.Event(), planner.Planner._look_ahead, Dispatcher.answer
    searched = []

    def search_late(*args):
        assert has_sent.wait(PATIENCE)
        searched.append(threading.current_thread())
        look_ahead(*args)

    async def answer_after_the_search(*args):
        answering = answer(*args)
        has_sent.set()
        await asyncio.to_thread(lambda: eventually(lambda: searched and not searched[0].is_alive()))
        return await answering

    monkeypatch.setattr(planner.Planner, "_look_ahead", search_late)
    monkeypatch.setattr(Dispatcher, "answer", answer_after_the_search)
    monkeypatch.setattr("stokehold.bulk.sending.window._DEPTH", {"generate": 0})
    monkeypatch.setattr("stokehold.bulk.sending.window._DEPTH_WHILE_LOOKING", 0)
    prompts = [[f"{document(number)} q{file}" for number in range(300)] for file in range(2)]
    for file, some in enumerate(prompts):
        parquet(tmp_path / "in" / f"{file}.parquet", prompt=some)
    source = tmp_path / "in" if kind == "files" else pa.table({"prompt": pa.chunked_array(prompts)})
    fleet.client.run(source, tmp_path / "out", **GENERATE)
    assert sent[0][0] == prompts[0][0]
    assert 300 < computed(sent) <= 300 + 2 * 64
    assert [text.strip() for text in column(tmp_path / "out", "text")] == prompts[0] + prompts[1]


def test_an_endless_input_is_sorted_in_windows(fleet, sent, tmp_path):
    prompts = (f"{document(number % 10)} {number}" for number in count())
    fleet.client.run(prompts, tmp_path / "out", limit=120, group_window=40, **GENERATE)
    numbers = [int(prompt.split()[1]) for task in sent for prompt in task]
    assert [number // 40 for number in numbers] == [place // 40 for place in range(120)]
    assert computed(sent) == 30


def test_a_full_disk_names_the_way_out_and_that_way_works(fleet, tmp_path, monkeypatch):
    def no_space(self, table):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(planner, "MEMORY_ROWS", 20)
    monkeypatch.setattr(RowFile, "add", no_space)
    source = parquet(tmp_path / "a.parquet", prompt=shuffled(10, questions=6))
    with pytest.raises(StokeholdError, match=r"No space left.*group window"):
        fleet.client.run(source, tmp_path / "out", **GENERATE)
    assert not scratch_folders(tmp_path)
    assert fleet.client.run(source, tmp_path / "out", group_window=15, **GENERATE).ok == 60


@pytest.mark.parametrize(("repeated", "is_worth_it"), [(0, False), (5, False), (250, True)])
def test_a_sample_of_the_prefixes_tells_whether_sorting_is_worth_it(monkeypatch, repeated, is_worth_it):
    monkeypatch.setattr(prefixes, "_SAMPLE_SIZE", 1000)
    repeats = prefixes.Repeats()
    for numbers in (range(5000), range(repeated)):
        asks = [[(document(number), None)] for number in numbers]
        repeats.add(Rows(Target("m", "generate"), pa.table({}), asks, np.zeros(0)))
    assert repeats.are_worth_sorting is is_worth_it


async def test_few_rows_are_in_flight_while_the_input_is_searched():
    async def admitted(is_looking_ahead, questions=1):
        window = Window(batch_size=1)
        row = Rows(Target("m", "generate", questions=questions), pa.table({}), [[]], np.ones(1, int))
        entering = [
            asyncio.create_task(window.enter(row, is_looking_ahead=is_looking_ahead)) for _ in range(3000)
        ]
        await asyncio.sleep(0)
        return sum(not task.cancel() for task in entering)

    slots, spare = 256, 4
    assert await admitted(True) == 2 * slots + spare
    assert await admitted(False) == 8 * slots + spare
    assert await admitted(False, questions=8) == slots + spare


@pytest.mark.slow
def test_a_kill_while_rows_wait_on_disk_leaves_nothing_behind_and_loses_no_row(fleet, tmp_path):
    """Long kept values make the rows too large for memory."""
    prompts, output = shuffled(2000), tmp_path / "out.jsonl"
    source = parquet(
        tmp_path / "a.parquet", prompt=prompts, notes=[f"{n:20000}" for n in range(len(prompts))]
    )
    with command(
        fleet.url, source, "-o", output, "--no-chat", "--task", "generate", "--keep", "notes"
    ) as process:
        eventually(lambda: scratch_folders(tmp_path) and output.exists() and output.stat().st_size > 50_000)
        process.kill()
        process.wait()
    assert scratch_folders(tmp_path)
    summary = fleet.client.run(source, output, keep="notes", **GENERATE)
    assert 0 < summary.resumed < summary.ok == len(prompts)
    rows = records(output)
    assert [(int(row["notes"]), row["text"].strip()) for row in rows] == list(enumerate(prompts))
    assert not scratch_folders(tmp_path)
