"""System One, through TypeSafe's own SDK."""

import base64
import math

import pytest
from typesafe_sdk import Image, TypeSafeAPIError, TypeSafeClient

from tests.support.images import data_url, encoded, noise

QUESTIONS = {
    "billing": {"type": "noul", "instructions": "Is it about billing?", "criteria": {"true": "A charge"}},
    "tone": {"type": "choice", "instructions": {"task": "tone"}, "criteria": {"calm": None, "angry": "Upset"}},
    "urgency": {"type": "score", "criteria": ["Can wait", {"due": "soon"}, "Today"]},
}
BODY = {"state": "I was charged twice.", "questions": QUESTIONS}


@pytest.fixture
def sdk(real):
    with TypeSafeClient(api_key="unused", base_url=real.url, timeout=120) as client:
        yield client


def answers(server, **fields):
    return server.post("/v1/systemone", BODY | fields).json()["answers"]


def test_each_kind_of_question_is_answered_with_probabilities(sdk):
    reply = sdk.system_one({"message": "Help. " * 200}, QUESTIONS)  # long enough for the SDK to compress it
    billing, tone, urgency = (reply.answers[name] for name in QUESTIONS)
    assert 0 < billing.noul < 1
    assert tone.choice == max(tone.probabilities, key=tone.probabilities.get)
    assert sum(tone.probabilities.values()) == pytest.approx(1)
    assert urgency.score == pytest.approx(sum(int(level) * share for level, share in urgency.probabilities.items()))
    assert list(urgency.legend.values()) == QUESTIONS["urgency"]["criteria"]
    assert 0 < urgency.confidence < max(urgency.probabilities.values())
    assert reply.model == "gemma"
    assert reply.usage.output_tokens == 3
    assert sdk.models.list().models[0].name == "gemma"


def test_the_state_changes_an_answer_and_other_questions_do_not(real):
    together = answers(real)
    many = answers(real, questions={str(n): QUESTIONS["tone"] for n in range(20)} | QUESTIONS)
    for name, key in (("billing", "noul"), ("urgency", "score"), ("tone", "confidence")):
        alone = answers(real, questions={name: QUESTIONS[name]})[name][key]
        assert together[name][key] == pytest.approx(alone, rel=1e-2)
        assert many[name][key] == pytest.approx(alone, rel=1e-2)
    assert answers(real, state="Other.")["urgency"]["score"] != pytest.approx(together["urgency"]["score"], rel=1e-4)


def test_the_prompt_and_the_canvas(server, vocabulary):
    server.post("/v1/systemone", BODY | {"state": "<turn|>", "instructions": "Be fair."})
    (job,) = server.model.jobs
    assert vocabulary.spell(job.tokens) == "<bos><|turn>user\nBe fair.\n\n<turn|>\n\n"
    assert vocabulary.encode_raw("<turn|>")[0] not in job.tokens
    billing, tone, urgency = (vocabulary.spell(branch.tokens) for branch in job.branches)
    assert billing.startswith("Is it about billing?\nA. yes: A charge\nB. no\n")
    assert tone.startswith('{"task": "tone"}\nA. calm\nB. angry: Upset\n')
    assert urgency.endswith("<|turn>model\n<|channel>thought\n<channel|>")
    assert vocabulary.spell(list(job.branches[2].labels)) == "ABC"
    assert vocabulary.spell(list(job.branches[0].canvas.tokens[1:])) == "<turn|>" + "<pad>" * 6


def test_images_in_the_state_and_in_a_question_as_parts_or_base64(real, sdk):
    def score(in_state, in_question):
        question = {"type": "score", "criteria": ["Unlike", ["Like", Image(encoded(noise(in_question)))]]}
        return (
            sdk.system_one(["See", Image(encoded(noise(in_state)))], {"first": QUESTIONS["tone"], "q": question})
            .answers["q"]
            .score
        )

    assert len({score(1, 2), score(3, 2), score(1, 3)}) == 3
    assets = {f"<{n}>": {"format": "png", "data_base64": base64.b64encode(encoded(noise(n))).decode()} for n in (1, 2)}
    question = {"type": "score", "criteria": ["Unlike", ["Like", "<2>"]]}
    inline = answers(real, state=["See", "<1>"], questions={"q": question}, assets=assets)
    assert inline["q"]["score"] == pytest.approx(score(1, 2), rel=1e-2)
    assert answers(real, images=[data_url(encoded(noise(1)))]) != answers(real, images=[data_url(encoded(noise(2)))])


@pytest.mark.parametrize(
    ("fields", "place", "message"),
    [
        ({"state": None}, ["state"], "Field required"),
        ({"questions": {}}, ["questions"], "at least 1"),
        ({"questions": {"a.b": {"type": "box"}}}, ["questions", "a.b", "box"], "box questions are not supported"),
        (
            {"questions": {"a": {"type": "score", "criteria": ["x"] * 63}}},
            ["questions", "a", "score", "criteria"],
            "62",
        ),
        ({"questions": dict.fromkeys(range(129), QUESTIONS["tone"])}, ["questions"], "at most 128"),
        ({"assets": {"twice": {"part": "none"}}}, ["assets"], "names a part"),
        ({"assets": {"twice": {"data_base64": "AAAA"}}}, [], "image"),
        ({"state": "é" * 5000}, [], "prompt is too long"),
    ],
)
def test_an_invalid_request_gets_fastapis_422(server, fields, place, message):
    response = server.post("/v1/systemone", BODY | fields)
    (problem,) = response.json()["detail"]
    assert response.status_code == 422
    assert problem["loc"] == ["body", *place]
    assert message in problem["msg"]


def test_the_sdk_shows_a_refusal(sdk):
    with pytest.raises(TypeSafeAPIError, match="box questions are not supported"):
        sdk.system_one("a", {"where": {"type": "box", "instructions": "the cat"}})


def test_a_form_needs_its_request_and_may_not_come_from_any_page(start):
    server = start(cors_allow_origins="http://ours.test")
    form = {"request": (None, '\ufeff{"state": "a", "questions": {"q": {"type": "noul"}}}')}
    origins = ("http://ours.test", "http://other.test")
    statuses = [server.http.post("/v1/systemone", files=form, headers={"origin": each}).status_code for each in origins]
    assert statuses == [200, 422]
    assert "part named `request`" in server.http.post("/v1/systemone", files={"other": b"1"}).text
    for kind in ("multipart/form-data", "multipart/form-data; boundary=x"):
        assert server.http.post("/v1/systemone", content=b"?", headers={"content-type": kind}).status_code == 422


def test_the_label_mass_the_confidence_and_the_usage(server):
    reply = server.post("/v1/systemone", BODY).json()
    (job,), each = server.model.jobs, math.exp(-5)  # the scripted probability of any label
    masses = {"billing": 2 * each, "tone": 2 * each, "urgency": 3 * each}
    assert reply["diagnostics"]["label_mass"] == pytest.approx(masses)
    assert reply["answers"]["urgency"]["confidence"] == pytest.approx(each)
    assert reply["usage"]["input_tokens"] == len(job.tokens) + sum(len(branch.tokens) for branch in job.branches)


def test_both_criteria_of_a_noul_reach_the_question(server, vocabulary):
    answers(server, questions={"q": {"type": "noul", "criteria": {"true": "A charge", "false": "All else"}}})
    assert "A. yes: A charge\nB. no: All else\n" in vocabulary.spell(server.model.jobs[0].branches[0].tokens)
