import json

import pytest

from tests.gateway.support import events_of

MODEL = "/v2/models/chat"


def generate(http, **body):
    return http.post(f"{MODEL}/generate", json={"text_input": "one two"} | body).json()


def generate_stream(http, **body):
    with http.stream("POST", f"{MODEL}/generate_stream", json={"text_input": "one two"} | body) as reply:
        return [event.data for event in events_of(reply)]


def test_a_reply_holds_the_prompt_unless_told_not_to(http):
    assert generate(http, id="7", parameters={"stream": False, "temperature": 0}) == {
        "id": "7",
        "model_name": "chat",
        "model_version": "1",
        "text_output": "one two one two",
    }
    assert generate(http, exclude_input_in_output=True)["text_output"] == " one two"
    assert generate(http, parameters={"exclude_input_in_output": "true"})["text_output"] == " one two"
    assert (
        generate(http, sampling_parameters='{"exclude_input_in_output": true}')["text_output"] == " one two"
    )


def test_parameters_are_joined_and_the_string_wins(http):
    string = json.dumps({"max_tokens": "1", "temperature": "0"})
    assert generate(http, max_tokens=3)["text_output"] == "one two one two one"
    joined = generate(http, parameters={"max_tokens": 5, "n": 2}, sampling_parameters=string)
    assert joined["text_output"] == ["one two one"] * 2
    assert generate(http, parameters={"sampling_parameters": string})["text_output"] == "one two one"


def test_each_return_switch_adds_its_output(http):
    names = ("finish_reason", "logprobs", "cumulative_logprob", "num_input_tokens", "num_output_tokens")
    reply = generate(http, max_tokens=3, **{f"return_{name}": True for name in names})
    reply["logprobs"] = [next(iter(step)) for step in json.loads(reply["logprobs"])]
    assert [reply[name] for name in names] == ["length", [" one", " two", " one"], -3, 2, 3]
    assert generate(http, return_num_output_tokens=True)["num_output_tokens"] == 2


def test_a_stream_has_deltas_only_when_asked_and_no_done(http):
    assert [event["text_output"] for event in generate_stream(http)] == ["one two one two"]
    events = generate_stream(http, parameters={"stream": True}, return_num_input_tokens=True)
    assert [event["text_output"] for event in events] == [" one", " two", ""]
    assert events[-1]["num_input_tokens"] == 2


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("chat/generate", {"text_input": None}, "text_input"),
        ("chat/generate", {"parameters": {"temprature": 0}}, "did you mean 'temperature'"),
        ("chat/generate", {"sampling_parameters": "{"}, "not valid JSON"),
        ("chat/generate", {"stream": True}, "generate_stream"),
        ("chat/generate_stream", {"stream": True, "exclude_input_in_output": False}, "exclude_input"),
        ("chat/generate_stream", {"stream": True, "text_input": "word " * 100}, "limit of 64"),
        ("chat/generate_stream", {"text_input": "word " * 100}, "limit of 64"),
        ("chat/versions/2/generate", {}, "no version '2'"),
        ("chta/generate", {}, "unknown model"),
    ],
)
def test_an_error_is_a_string_with_400(http, path, body, cause):
    reply = http.post(f"/v2/models/{path}", json={"text_input": "a"} | body)
    assert (reply.status_code, cause in reply.json()["error"]) == (400, True)


def test_a_route_may_name_a_version_and_a_model_with_a_slash(http):
    reply = http.post("/v2/models/org/chat/versions/1/generate", json={"text_input": "a"}).json()
    assert (reply["model_name"], reply["text_output"]) == ("org/chat", "a a")


def test_health_and_metadata(http):
    for path in ("health/live", "health/ready", "models/chat/ready", "models/chat/versions/1/ready"):
        assert http.get(f"/v2/{path}").status_code == 200
    assert http.get("/v2/models/idle/ready").status_code == 400
    assert http.get("/v2").json()["extensions"] == ["generate"]
    metadata = http.get(f"{MODEL}/versions/1").json()
    assert (metadata["name"], metadata["inputs"][0]["name"]) == ("chat", "text_input")
