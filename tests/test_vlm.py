import base64
import io
import json
import time
from pathlib import Path

import numpy as np
import pytest
from chat_server import completion, fault, images, serving, silence, text
from commands import MICROWAVE, ctxrl, ctxrl_json, read_episodes, refusal
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from ctxrl.backends.vlms.replies import BadReplyError, clean_proposals, extract

KEY = "sk-test-0123456789abcdef"
SEARCH = (
    "search-prompts",
    "--task",
    "toy/plain",
    "--policy",
    "toy:5",
    "--vlm",
    "openai:test",
    "--out",
    "run",
)
SUMMARY = json.dumps({"summary": "It drifts off."})


UNTHINKING = st.text(max_size=40).filter(lambda words: "think>" not in words)


def proposals(*prompts):
    return json.dumps({"analysis": {"new_prompts": "not these"}, "new_prompts": prompts})


def obliging(request):
    return completion(SUMMARY if images(request) else proposals("shut the lid", "wave"))


def decoded(url):
    return np.array(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))))


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


def assert_key_is_nowhere(done):
    assert KEY not in done.stdout + done.stderr
    assert not any(KEY.encode() in path.read_bytes() for path in Path().rglob("*") if path.is_file())


def test_a_search_survives_every_kind_of_bad_reply(monkeypatch):
    script = [
        # Round 1.
        lambda: fault(429, "slow down"),
        silence,
        lambda: completion(None),
        lambda: completion('{"new_prompts": ["cut o', "length"),
        lambda: completion(proposals("Close the box.", "", "x" * 300)),
        lambda: completion(f"Sure!\n```json\n{proposals('wave', 'WAVE', 7)}\n```"),
        # Round 2.
        lambda: fault(503, "loading"),
        lambda: completion("I would rather chat than follow a schema."),
        lambda: completion(f"<think>{proposals('a draft')}"),
        lambda: completion(f"{proposals('a draft')}</think>{proposals('shut the lid', f'say {KEY}')}"),
    ]

    def answer(request):
        if "response_format" in request:
            return fault(400, "response_format is not supported")
        if len(images(request)) > 1:
            return fault(400, "At most 1 image(s) may be provided in one request.")
        return (
            completion('{"summary": "It drifts\\u001b[2J\\n off."}') if images(request) else script.pop(0)()
        )

    with serving(answer, monkeypatch) as requests:
        done = ctxrl(*SEARCH, "--rounds", 2, "--vlm-timeout", 0.7, "--json")
    assert done.returncode == 0 and not script, done.stderr
    result = json.loads(done.stdout)
    assert [trial["prompt"] for trial in result["tried"]] == [
        "close the box",
        "wave",
        "shut the lid",
        "say [key]",
    ]
    assert [(trial["prompt"], trial["summary"]) for trial in result["pool"]] == [
        ("shut the lid", "It drifts[2J off.")
    ]
    assert result["vlm"] == {"calls": 11, "input_tokens": 11000, "output_tokens": 110}
    assert requests[0]["authorization"] == f"Bearer {KEY}"
    assert_key_is_nowhere(done)


def test_proposals_come_from_the_text_history_and_a_resumed_search_asks_nothing_twice(monkeypatch):
    with serving(obliging, monkeypatch) as requests:
        first = ctxrl_json(*SEARCH, "--rounds", 1)
        (asked,) = [text(request) for request in requests if not images(request)]
        assert '"close the box": 0 of 2 succeeded. It drifts off.' in asked
        assert [len(images(request)) for request in requests if images(request)] == [8, 8, 8]
        assert ctxrl_json(*SEARCH, "--rounds", 1) == first and len(requests) == first["vlm"]["calls"] == 4


def test_summaries_overlap_the_next_rollouts(monkeypatch):
    stored_meanwhile = []

    def answer(request):
        if 'told "shut the lid"' in text(request):
            before = len(list(Path("run").glob("episodes/*.h5")))
            time.sleep(2)
            stored_meanwhile.append(len(list(Path("run").glob("episodes/*.h5"))) - before)
        return obliging(request)

    with serving(answer, monkeypatch):
        ctxrl_json("search-prompts", "--task", "toy/slow", *SEARCH[3:], "--rounds", 1, "--preset", "paper")
    assert stored_meanwhile[0] > 0


@pytest.mark.parametrize(
    ("reply", "status", "message"),
    [
        (completion(None, "length"), 1, "--vlm-tokens"),
        (completion("no JSON here"), 1, "no usable reply in 4 tries"),
        (fault(429, "slow down"), 75, "429"),
        ((429, {"error": {"message": "no credit", "code": "insufficient_quota"}}), 2, "no credit"),
        (fault(400, "This model's maximum context length is 512 tokens."), 2, "lower --vlm-tokens"),
        (fault(401, f"Incorrect API key: {KEY}"), 2, "401"),
        ((200, ["not", "a", "completion"]), 1, "not a chat completion"),
    ],
)
def test_a_hopeless_server_stops_the_search_with_its_rollouts_kept(monkeypatch, reply, status, message):
    with serving(lambda request: reply, monkeypatch) as requests:
        done = ctxrl(*SEARCH, "--rounds", 1)
    assert (done.returncode, done.stdout, len(requests) <= 7) == (status, "", True)
    assert message in done.stderr.splitlines()[-1] and "Traceback" not in done.stderr
    assert [episode["prompt"] for episode in read_episodes("run")] == [
        "close the box"
    ] * 2  # No other proposer.
    assert_key_is_nowhere(done)
    with serving(obliging, monkeypatch):
        assert ctxrl_json(*SEARCH, "--rounds", 1)["pool"]


def test_a_state_policys_frames_arrive_upright_and_unmirrored(monkeypatch):
    search = (
        "search-prompts",
        "--task",
        MICROWAVE,
        "--policy",
        "random",
        "--vlm",
        "openai:test",
        "--workers",
        1,
    )
    with serving(obliging, monkeypatch) as requests:
        ctxrl_json(
            *search, "--preset", "paper", "--rounds", 1, "--candidates", 1, "--rollouts", 1, "--vlm-images", 1
        )
    (sheet,) = map(decoded, images(requests[0]))
    assert sheet.shape == (2 * 256, 4 * 256, 3)
    first = sheet[:256, :256]
    # The cupboards are at the top, and the black microwave on the right.
    assert (
        first[:50].mean() < first[-30:].mean() / 2
        and first[110:200, -25:].mean() < first[170:200, :25].mean() / 2
    )


def test_a_whole_list_is_taken_from_a_spoiled_object():
    assert extract('{"new_prompts": ["a", "b"], "more": [["-" \'c\'].', "new_prompts") == ["a", "b"]
    with pytest.raises(BadReplyError):
        extract('{"new_prompts": ["a", "b', "new_prompts")


def test_without_a_key_or_a_server_nothing_starts(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    assert "OPENAI_API_KEY" in refusal(*SEARCH) and not Path("run").exists()


@settings(derandomize=True, deadline=None)
@given(UNTHINKING, st.lists(UNTHINKING | st.just("x" * 250), max_size=8))
def test_whatever_a_model_writes_proposals_are_single_printable_new_lines(chatter, prompts):
    value = extract(f"{chatter}\n{json.dumps({'new_prompts': prompts})}", "new_prompts")
    assert value == prompts
    try:
        cleaned = clean_proposals(value, ["0"], 5)
    except BadReplyError:
        return
    assert 0 < len(cleaned) == len({*cleaned} - {"0"}) <= 5
    assert all(
        prompt.isprintable() and prompt == prompt.strip() and prompt[0] not in "#[" for prompt in cleaned
    )


@pytest.mark.parametrize(
    "objection",
    [fault(500, "this model only supports one image"), completion(SUMMARY, read=2048)],
    ids=["as a server fault", "by cutting the prompt"],
)
def test_frames_are_tiled_however_a_server_objects_to_them(monkeypatch, objection):
    with serving(
        lambda asked: objection if len(images(asked)) > 1 else obliging(asked), monkeypatch
    ) as requests:
        result = ctxrl_json(*SEARCH, "--rounds", 1)
    assert result["pool"][0]["summary"] == "It drifts off."
    assert [len(images(request)) for request in requests if images(request)][-1] == 1


def test_the_reply_is_shortened_to_fit_a_small_context(monkeypatch):
    def answer(request):
        if request["max_completion_tokens"] > 1500:
            return fault(400, "This model's maximum context length is 8192 tokens.")
        return obliging(request)

    with serving(answer, monkeypatch) as requests:
        assert ctxrl_json(*SEARCH, "--rounds", 1)["pool"]
    assert requests[-1]["max_completion_tokens"] == 1024


def test_a_server_that_ignores_the_limit_on_its_reply_gets_it_under_the_older_name(monkeypatch):
    def answer(request):
        content = obliging(request)[1]["choices"][0]["message"]["content"]
        return completion(content, written=min(request.get("max_tokens", 900), 900))

    with serving(answer, monkeypatch) as requests:
        done = ctxrl(*SEARCH, "--rounds", 1, "--vlm-tokens", 300)
    assert "wrote past --vlm-tokens" in done.stderr and requests[-1]["max_tokens"] == 300
