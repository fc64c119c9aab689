"""Real clients, through the gateway, on real vLLM."""

import base64
import json
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import openai
import pydantic
import pytest

from stokehold_gateway.local import LocalGateway
from tests.gateway.support import events_of, said
from tests.vllm import tiny_models

pytestmark = [pytest.mark.vllm, pytest.mark.filterwarnings("ignore:deprecated")]

PATIENCE = 300
GREEDY = {"temperature": 0, "max_tokens": 8}
END_THE_TURN = {"logit_bias": {"2": 100}}  # after a tool call, a model this small must be pushed to
FRANCE = said("What is the capital of France?")
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "parameters": CITY | {"additionalProperties": False}}


@pytest.fixture(scope="module")
def gateway(chat, tmp_path_factory):
    """Its fleet file has only `chat`. It serves the other models once their workers register them."""
    fleet = json.loads(chat.supervisor.fleet_file.read_text())
    with LocalGateway(chat.redis_url, fleet, tmp_path_factory.mktemp("gateway")) as gateway:
        yield gateway.wait_until_ready()


@pytest.fixture(scope="module")
def sdk(gateway):
    options = {"api_key": "unused", "max_retries": 0, "timeout": PATIENCE}
    with openai.OpenAI(base_url=f"{gateway.url}/v1", **options) as sdk:
        yield sdk


@pytest.fixture(scope="module")
def http(gateway):
    with httpx.Client(base_url=gateway.url, timeout=PATIENCE) as http:
        yield http


def test_a_chat_is_the_same_whole_streamed_and_from_the_library(sdk, chat):
    options = {"model": "gpt-4o-mini", "messages": FRANCE, "logprobs": True, "top_logprobs": 2, **GREEDY}
    whole = sdk.chat.completions.create(**options)
    *chunks, last = sdk.chat.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )
    text, pieces = whole.choices[0].message.content, [chunk.choices[0] for chunk in chunks]
    assert "Paris" in text
    assert (
        "".join(piece.delta.content or "" for piece in pieces) == text == chat.generate(FRANCE, GREEDY).text
    )
    tokens = [entry for piece in pieces if piece.logprobs for entry in piece.logprobs.content]
    assert [entry.token for entry in tokens] == [entry.token for entry in whole.choices[0].logprobs.content]
    assert len(tokens) == last.usage.completion_tokens == whole.usage.completion_tokens
    assert len(tokens[0].top_logprobs) == 2


def test_an_adapter_is_named_as_a_model_and_changes_the_answer(sdk):
    base, adapted = (
        sdk.completions.create(model=model, prompt="Once upon a time", logprobs=0, **GREEDY).choices[0]
        for model in ("chat", "noise")
    )
    assert base.logprobs.token_logprobs != pytest.approx(adapted.logprobs.token_logprobs, abs=1e-3)


def test_a_tool_is_called_whole_and_streamed_and_its_answer_goes_back(sdk):
    options = {
        "model": "chat",
        "messages": FRANCE,
        "tools": [{"type": "function", "function": WEATHER}],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "temperature": 0,
        "max_tokens": 100,
        **END_THE_TURN,
    }
    message = sdk.chat.completions.create(**options).choices[0].message
    [call] = message.tool_calls
    assert json.loads(call.function.arguments)["city"] in ("Paris", "Rome")
    with sdk.chat.completions.stream(**options) as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.name == call.function.name == "weather"
    # vLLM writes a whole call's arguments anew, so their spacing differs.
    assert json.loads(streamed.function.arguments) == json.loads(call.function.arguments)
    history = [*FRANCE, message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
    assert sdk.chat.completions.create(model="chat", messages=history, **GREEDY).usage.completion_tokens


def test_responses_answer_stream_parse_and_call_tools(sdk):
    class Verdict(pydantic.BaseModel):
        true: bool

    asked = {"model": "chat", "input": FRANCE[0]["content"], "temperature": 0, "max_output_tokens": 100}
    brief = asked | {"max_output_tokens": 8}
    whole = sdk.responses.create(**brief)
    *_, last = sdk.responses.create(**brief, stream=True)
    assert "Paris" in whole.output_text
    assert last.response.output_text == whole.output_text
    assert isinstance(sdk.responses.parse(**asked, text_format=Verdict).output_parsed, Verdict)
    tool = {
        "tools": [{"type": "function", **WEATHER}],
        "tool_choice": {"type": "function", "name": "weather"},
    }
    with sdk.responses.stream(**asked, **tool, extra_body=END_THE_TURN) as stream:
        [call] = stream.get_final_response().output
    assert (call.name, json.loads(call.arguments).keys()) == ("weather", {"city"})
    answer = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
    assert sdk.responses.create(**brief | {"input": [*FRANCE, call, answer]}).usage.output_tokens


def test_completions_echo_with_the_prompts_logprobs_as_evaluation_harnesses_ask(sdk):
    reply = sdk.completions.create(
        model="chat", prompt=["one two", "a b c"], echo=True, logprobs=1, max_tokens=1
    )
    assert [len(choice.logprobs.tokens) for choice in reply.choices] == [3, 4]
    assert reply.choices[0].text.startswith("one two")
    assert reply.choices[0].logprobs.token_logprobs[0] is None


def test_no_part_of_a_stop_string_leaks_into_a_stream(sdk):
    options = {"model": "chat", "prompt": "1, 2, 3, 4,", **GREEDY}
    whole = sdk.completions.create(**options).choices[0].text
    chunks = sdk.completions.create(**options, stop=", 6", stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole[: whole.index(", 6")]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "fields",
    [
        {"messages": said("word " * 2000)},
        {"logit_bias": {"999999": 1}},
        {"stop_token_ids": [999_999]},
        {"messages": said([{"type": "nonsense"}])},
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "x", "schema": {"type": "nonsense"}},
            }
        },
    ],
)
def test_what_only_vllm_can_refuse_is_400(http, fields, stream):
    body = {"model": "chat", "messages": FRANCE, "stream": stream, **GREEDY} | fields
    assert http.post("/v1/chat/completions", json=body).status_code == 400


def test_tritons_documented_bodies(http):
    prompt = "What is Triton Inference Server?"
    parameters = {"stream": False, "temperature": 0, "max_tokens": 6, "ignore_eos": True}
    body = {"text_input": prompt, "parameters": parameters}
    whole = http.post("/v2/models/chat/generate", json=body).json()["text_output"]
    assert whole.startswith(prompt)
    streaming = {
        "text_input": prompt,
        "stream": True,
        "sampling_parameters": json.dumps({"temperature": "0", "max_tokens": "6", "ignore_eos": "true"}),
        "return_num_output_tokens": True,
        "return_finish_reason": True,
    }
    with http.stream("POST", "/v2/models/chat/versions/1/generate_stream", json=streaming) as reply:
        events = [event.data for event in events_of(reply)]
    assert prompt + "".join(event["text_output"] for event in events) == whole
    assert (sum(event["num_output_tokens"] for event in events), events[-1]["finish_reason"]) == (6, "length")


def test_embeddings_equal_the_librarys_and_obey_their_parameters(sdk, mini):
    def embed(input, **options):
        return sdk.embeddings.create(model="mini", input=input, **options)

    vectors = [item.embedding for item in embed(["cat", "dog"]).data]
    np.testing.assert_allclose(vectors, mini.embed(["cat", "dog"]).vectors, atol=1e-5)
    assert len(embed("cat", dimensions=32).data[0].embedding) == 32
    assert embed("word " * 2000, extra_body={"truncate_prompt_tokens": 8}).usage.prompt_tokens == 8
    with pytest.raises(openai.BadRequestError, match="limit"):
        embed("word " * 2000)


def test_rerank_and_score_put_the_bees_first(http, rank):
    query, documents = "what do bees make", ["Trains run on rails.", "Bees make honey."]
    ranked = http.post("/rerank", json={"model": "rank", "query": query, "documents": documents}).json()[
        "results"
    ]
    scored = http.post("/score", json={"model": "rank", "text_1": query, "text_2": documents}).json()["data"]
    assert [item["index"] for item in ranked] == [1, 0]
    assert [item["relevance_score"] for item in ranked] == pytest.approx(
        [item["score"] for item in scored[::-1]]
    )
    [classified] = http.post("/classify", json={"model": "rank", "input": query}).json()["data"]
    assert classified["num_classes"] == len(classified["probs"]) == 1


def guidellm(gateway, folder, rows, tokenizer, *arguments, **backend):
    """The requests of a GuideLLM run over these rows, by how they ended."""
    data, report = folder / "rows.jsonl", folder / "report.json"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = {
        "backend": {"kind": "openai_http", "target": gateway.url, **backend},
        "profile": {"kind": "synchronous"},
        "constraint": {"kind": "max_requests", "count": len(rows)},
        "tokenizer": {"kind": "huggingface_auto", "model": tokenizer},
        "data": {"kind": "json_file", "path": str(data)},
        "output": {"kind": "json", "path": str(report)},
    }
    flags = [part for name, value in options.items() for part in (f"--{name}", json.dumps(value))]
    command = [
        sys.executable,
        Path(__file__).parent.with_name("run_guidellm.py"),
        "run",
        *flags,
        *arguments,
        "--disable-progress",
    ]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=PATIENCE)
    assert run.returncode == 0, run.stdout[-2000:] + run.stderr[-4000:]
    return json.loads(report.read_text())["benchmarks"][0]["requests"]


@pytest.mark.slow
def test_guidellm_measures_a_chat(gateway, chat, tmp_path):
    rows = [{"prompt": f"Count to {number}.", "output_tokens_count": 5} for number in range(3)]
    requests = guidellm(gateway, tmp_path, rows, chat.source, model="chat")
    assert not requests["errored"]
    assert [request["output_tokens"] for request in requests["successful"]] == [5, 5, 5]
    assert all(request["time_to_first_token_ms"] for request in requests["successful"])


@pytest.mark.slow
def test_guidellm_sends_a_scene_to_prithvi(gateway, chat, prithvi, site, tmp_path):
    tiny_models.geotiff(site.listed / "guidellm.tif", bands=13)
    scene = {"data": f"{site.url}/guidellm.tif", "data_format": "url", "out_data_format": "b64_json"}
    rows = [{"prompt": {"data": scene | {"indices": [1, 2, 3, 8, 11, 12]}, "priority": 0}}] * 2
    mapper = ("--data-column-mapper", "kind=pooling_column_mapper")
    requests = guidellm(
        gateway, tmp_path, rows, chat.source, *mapper, model="prithvi", request_format="/pooling"
    )
    assert (len(requests["successful"]), requests["errored"]) == (2, [])
    assert site.requested.count("/listed/guidellm.tif") == 2


@pytest.mark.slow
def test_pooling_gives_a_mask_in_the_scenes_place_and_opens_only_listed_urls(http, prithvi, site, tmp_path):
    import rasterio

    scene = tiny_models.geotiff(tmp_path / "scene.tif")
    data = {"data": base64.b64encode(scene.read_bytes()).decode(), "data_format": "b64_json"}
    reply = http.post("/pooling", json={"model": "prithvi", "data": data, "stream": True}).json()
    with rasterio.open(scene) as given, rasterio.MemoryFile(base64.b64decode(reply["data"]["data"])) as file:
        mask = file.open()
        assert (mask.shape, mask.crs, mask.transform) == (given.shape, given.crs, given.transform)
    unlisted = {"data": f"{site.origin}/listed-not/gateway.tif", "data_format": "url"}
    assert http.post("/pooling", json={"model": "prithvi", "data": unlisted}).status_code == 400
    assert "/listed-not/gateway.tif" not in site.requested
