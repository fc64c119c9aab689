"""Images, reasoning and tracing, on a tiny vision model with random weights."""

import base64
import json
import os

import pytest

from stokehold import InvalidRequest
from tests.bulk.documents import pdf
from tests.bulk.files import column
from tests.bulk.reading import save
from tests.support import eventually, plain_app
from tests.vllm import tiny_models
from tests.vllm.conftest import PATIENCE

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

HELLO = [{"role": "user", "content": "a"}]


@pytest.fixture(scope="module")
def vision(warm, site, tmp_path_factory):
    from PIL import Image

    for colour in ("red", "blue", "green"):
        Image.new("RGB", (40, 40), colour).save(site.listed / f"{colour}.png")
    Image.new("RGB", (400, 3), "blue").save(site.listed / "wide.png")
    Image.new("RGB", (40, 40), "black").save(site.unlisted / "secret.png")
    (site.listed / "link.png").symlink_to(site.unlisted / "secret.png")
    engine = {
        "max_model_len": 512,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 512,
        "reasoning_parser": "deepseek_r1",
        "logprobs_mode": "processed_logprobs",
        "otlp_traces_endpoint": f"{site.origin}/v1/traces",
    }
    env = {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf", "OTEL_BSP_SCHEDULE_DELAY": "100"}
    folder = tiny_models.vision_model(tmp_path_factory.mktemp("vision"))
    allowances = site.allowances | {"allow_extra": ["mm_processor_kwargs"]}
    with warm("vision", model=str(folder), engine=engine, env=env, **allowances) as vision:
        yield vision
        assert vision.worker().restarts == 0


def data_url(path):
    return f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


def sees(vision, *parts, **params):
    """What the model makes of some parts, as the likelihood of its first token."""
    conversation = [{"role": "user", "content": [*parts, {"type": "text", "text": "a"}]}]
    result = vision.generate(conversation, temperature=0, max_tokens=1, logprobs=0, **params)
    return result.choices[0].logprobs[0].logprob


def test_an_image_changes_the_answer_and_reads_the_same_from_every_listed_place(vision, site):
    red = pytest.approx(sees(vision, image(data_url(site.listed / "red.png"))), abs=1e-5)
    assert sees(vision, image(data_url(site.listed / "blue.png"))) != red
    assert sees(vision, image(f"{site.url}/red.png")) == red
    assert sees(vision, image((site.listed / "red.png").as_uri())) == red
    assert sees(vision, {"image_url": f"{site.url}/red.png"}) == red


@pytest.mark.parametrize("options", [{}, {"do_image_splitting": False}, {"size": {"longest_edge": 32}}])
@pytest.mark.parametrize("names", [["red"], ["wide", "red"]])
def test_an_image_in_one_tile_or_several_gets_the_answer_of_transformers(vision, site, names, options):
    from PIL import Image
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(vision.source)
    files = [site.listed / f"{name}.png" for name in names]
    parts = [*({"type": "image"} for _ in files), {"type": "text", "text": "a"}]
    prompt = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    inputs = processor(
        text=prompt,
        images=list(map(Image.open, files)),
        add_special_tokens=False,
        return_tensors="pt",
        **options,
    )
    logits = AutoModelForImageTextToText.from_pretrained(vision.source)(**inputs).logits[0, -1]
    ours = sees(vision, *map(image, map(data_url, files)), extra={"mm_processor_kwargs": options})
    assert ours == pytest.approx(logits.log_softmax(0).max().item(), abs=1e-4)


@pytest.mark.parametrize("options", [{"max_image_size": {"longest_edge": 16}}, {"do_normalize": False}])
def test_tiles_that_the_model_cannot_read_fail_only_their_job(vision, site, options):
    black = image(data_url(site.unlisted / "secret.png"))
    with pytest.raises(InvalidRequest, match="tiles"):
        sees(vision, black, extra={"mm_processor_kwargs": options})
    assert vision.worker().restarts == 0


def test_labels_see_an_image_which_a_cut_conversation_keeps(vision, site):
    def choose(colour, text, **params):
        parts = [image(data_url(site.listed / f"{colour}.png")), {"type": "text", "text": text}]
        return vision.generate([{"role": "user", "content": parts}], labels=["ab", "ac"], **params)

    red = choose("red", "abc")
    assert choose("blue", "abc").coverage != pytest.approx(red.coverage, rel=1e-4, abs=0)
    cut = choose("red", "x" * 1000 + "abc", truncate_prompt_tokens=red.usage.prompt_tokens)
    assert cut.coverage == pytest.approx(red.coverage, rel=1e-4, abs=0)


def test_a_uuid_cannot_stand_for_another_requests_image(vision, site):
    red, blue = (image(f"{site.url}/{colour}.png") | {"uuid": "same"} for colour in ("red", "blue"))
    assert sees(vision, red) != pytest.approx(sees(vision, blue), abs=1e-5)


def test_a_refused_job_does_not_spoil_its_image_for_the_next(vision, site):
    green = image(f"{site.url}/green.png")
    with pytest.raises(InvalidRequest):
        sees(vision, green, stop_token_ids=[999999])
    assert sees(vision, green) < 0


@pytest.mark.parametrize(
    "spelt",
    [
        image,
        lambda url: {"image_url": url},
        lambda url: {"type": "input_image", "image_url": url},
        lambda url: {"type": "text", "text": "a", "uuid": "1", "image_url": {"url": url}},
        lambda url: {"type": "audio_url", "audio_url": {"url": url}},
        lambda url: {"video_url": url},
    ],
)
def test_no_spelling_of_a_media_part_opens_an_unlisted_url(vision, site, spelt):
    with pytest.raises(InvalidRequest, match="allow_urls"):
        sees(vision, spelt(f"{site.origin}/listed-not/secret.png"))
    assert "/listed-not/secret.png" not in site.requested


def test_neither_a_redirect_nor_a_link_leads_out_of_a_listed_place(vision, site):
    for url, cause in {
        f"{site.url}/moved/secret.png": "redirects are not followed",
        f"{site.url}/%2e%2e/listed-not/secret.png": "allow_urls",
        f"file://{site.listed}/../listed-not/secret.png": "allow_paths",
        f"file://{site.listed}/link.png": "allow_paths",
        f"{site.url}/missing.png": "answered 404",
        "data:image/png;base64,AAAA": "(?i)image",
    }.items():
        with pytest.raises(InvalidRequest, match=cause):
            sees(vision, image(url))
    assert not [path for path in site.requested if "listed-not" in path]


@pytest.mark.parametrize("input", ["a", HELLO], ids=["prompt", "conversation"])
def test_there_is_exactly_one_bos(vision, input):
    tokens = [
        entry.token for entry in vision.generate(input, max_tokens=1, prompt_logprobs=0).prompt_logprobs
    ]
    assert tokens[:2] == ["<s>", "a"]


def test_reasoning_is_kept_apart_from_the_answer(vision):
    # Each of these tokens is the likeliest until it has been used.
    ids = tiny_models.tokenizer().convert_tokens_to_ids(["X", "</think>", "Y"])
    script = {"logit_bias": dict(zip(ids, (100, 90, 80), strict=True)), "repetition_penalty": 2}
    params = script | {"temperature": 0, "max_tokens": 3}
    events, streamed = vision.stream(HELLO, params)
    assert streamed.choices == vision.generate(HELLO, params).choices
    assert (streamed.choices[0].reasoning, streamed.text) == ("X", "Y")
    assert "".join(event.reasoning or "" for event in events) == "X"


def test_a_plain_prompts_constraint_does_not_wait_for_reasoning_to_end(vision):
    assert vision.generate("a", max_tokens=9, structured_outputs={"choice": ["yes"]}).text == "yes"


def test_infinite_and_undefined_logprobs_are_strict_json(vision):
    params = {"max_tokens": 1, "temperature": 1, "logprobs": 2}
    events, only_one_token = vision.stream("a", params, allowed_token_ids=[70])
    assert [entry.logprob for entry in only_one_token.choices[0].logprobs[0].top] == [0, -9999]
    assert events[0].logprobs == only_one_token.choices[0].logprobs
    no_token_at_all = vision.generate("a", params, allowed_token_ids=[1], min_tokens=1)
    assert no_token_at_all.choices[0].logprobs[0].logprob is None


def test_the_producers_trace_reaches_the_engine(vision, site):
    trace = os.urandom(16)
    headers = {"traceparent": f"00-{trace.hex()}-{'1' * 16}-01"}
    with plain_app(vision.redis_url) as app:
        arguments = ["a", {"max_tokens": 1}]
        app.send_task("stokehold.generate", arguments, queue="stokehold.vision", headers=headers).get(
            PATIENCE
        )
    for name in (b"llm_request", b"stokehold.wait", b"stokehold.run"):
        eventually(lambda name=name: any(trace in spans and name in spans for spans in site.posted))


def test_reasoning_can_be_left_out_or_cut_to_a_budget(vision):
    ids = tiny_models.tokenizer().convert_tokens_to_ids(["X", "</think>", "Y"])
    script = {"logit_bias": dict(zip(ids, (100, 90, 80), strict=True)), "repetition_penalty": 2}
    [choice] = vision.generate(HELLO, script, temperature=0, max_tokens=3, include_reasoning=False).choices
    assert (choice.reasoning, choice.text) == (None, "Y")
    think = tiny_models.tokenizer().convert_tokens_to_ids("<think>")
    endless = {"logit_bias": {think: 100, ids[0]: 40}, "repetition_penalty": 3}
    unbounded, bounded = (
        vision.generate(HELLO, endless, temperature=0, max_tokens=8, return_token_ids=True, **budget)
        for budget in ({}, {"thinking_token_budget": 2})
    )
    assert ids[1] not in unbounded.choices[0].token_ids
    assert ids[1] in bounded.choices[0].token_ids


def test_tools_with_no_parser_name_the_fleet_files_keys(vision):
    with pytest.raises(InvalidRequest, match=r"tool_call_parser.* in \[models.vision.engine\]"):
        vision.generate(HELLO, tools=[{"type": "function", "function": {"name": "weather"}}])


def test_a_run_shows_the_model_each_image_and_each_page(vision, site, tmp_path):
    save(tmp_path / "in" / "a.png", (site.listed / "red.png").read_bytes())
    save(tmp_path / "in" / "b.pdf", pdf("W" * 4000, ""))
    options = {"images": True, "template": "a", "temperature": 0, "max_tokens": 1, "logprobs": 0}
    summary = vision.client.run(tmp_path / "in", tmp_path / "out", model=vision.name, **options)
    assert (summary.ok, summary.failed) == (3, 0)
    answers = map(json.loads, column(tmp_path / "out", "choices"))
    red, inked, blank = (choices[0]["logprobs"][0]["logprob"] for choices in answers)
    assert red == pytest.approx(sees(vision, image(data_url(site.listed / "red.png"))), abs=1e-5)
    assert inked != pytest.approx(blank, abs=1e-5)
