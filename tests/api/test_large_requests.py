"""One client's huge request costs little, and holds up nobody's small one."""

import asyncio
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
from PIL import Image

from serve_app.api.chat.schema import ChatRequest
from serve_app.conversation import Conversation, Message, Text, Thought, ToolCall, ToolResult
from serve_app.errors import ContextOverflow, Overloaded
from serve_app.gemma.prompt.render import render
from serve_app.gemma.vocabulary import Vocabulary
from serve_app.generation import images
from serve_app.generation.truncation import Truncation
from serve_app.utils import thread_pool
from tests.support.images import data_url, encoded
from tests.support.serving import eventually

HUGE = "word " * 200_000


@pytest.fixture
def tokenised(monkeypatch):
    """The length of each text that is tokenised."""
    lengths = []
    encode = Vocabulary.encode

    def counting(self, pieces):
        pieces = list(pieces)
        lengths.extend(len(piece) for piece in pieces if isinstance(piece, str))
        return encode(self, pieces)

    monkeypatch.setattr(Vocabulary, "encode", counting)
    return lengths


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/chat", {"messages": [{"role": "user", "content": HUGE}]}),
        ("/chat", {"messages": [{"role": "user", "content": "word " * 100}] * 2000}),
        ("/v1/completions", {"prompt": HUGE}),
        ("/v1/fim/completions", {"prompt": HUGE, "suffix": "."}),
        ("/v1/responses", {"input": [{"type": "function_call", "call_id": "c", "name": "f", "arguments": HUGE}]}),
        ("/v1/responses", {"input": HUGE, "truncation": "auto"}),
        ("/v1/systemone", {"state": HUGE, "questions": {"q": {"type": "noul", "instructions": "So?"}}}),
    ],
    ids=range(7),
)
def test_tokenising_stops_once_the_context_is_passed(start, tokenised, path, body):
    assert "prompt is too long" in start(max_context_length=500).post(path, body).text
    assert sum(tokenised) < len(HUGE) / 10


def test_counting_stays_exact_and_a_refusal_estimates_the_count(start):
    server = start(max_context_length=500)
    body = {"messages": [{"role": "user", "content": HUGE[:200_000]}]}
    exact = server.post("/v1/messages/count_tokens", body).json()["input_tokens"]
    assert exact == server.post("/tokenize", body).json()["count"] > 40_000
    assert int(server.post("/chat", body).json()["error"]["message"].split()[4]) == pytest.approx(exact, rel=0.01)


def test_a_text_that_just_fits_is_never_refused_for_its_slices(published_vocabulary):
    text = "".join(random.Random(0).choices([" " * 40, " internationalization", "-" * 32, "\n" * 9], k=9000))
    count = len(published_vocabulary.encode([text]))
    published_vocabulary.refuse_beyond(count, [text])
    with pytest.raises(ContextOverflow):
        published_vocabulary.refuse_beyond(count - 100, [text])


def test_messages_are_counted_before_they_are_validated(server, monkeypatch):
    monkeypatch.setattr(ChatRequest, "model_validate", None)
    assert "20,000 messages" in server.post("/chat", {"messages": [7] * 20_001}).text
    assert "80,000 items" in server.post("/v1/responses", {"input": [7] * 80_001}).text


def long_conversation(chance, rounds):
    messages = [Message("system", [Text("Be brief.")])]
    for number in range(rounds):
        said = Text("x" * chance.randint(1, 60))
        call = [Message("assistant", [Thought("hm " * 9), ToolCall("f", {"a": number}, f"c{number}")])]
        call += [Message("tool", [ToolResult("done", f"c{number}")])]
        kinds = [[Message("user", [said])], [Message("assistant", [said])], call, [Message("system", [Text("s")])]]
        messages += chance.choices(kinds, [9, 9, 9, 0.3])[0]
    return Conversation(messages, thinking=True)


@pytest.mark.parametrize("seed", range(20))
def test_truncation_keeps_nearly_all_that_fits(vocabulary, seed):
    chance = random.Random(seed)
    rendered = partial(render, vocabulary=vocabulary)
    whole = long_conversation(chance, 60)
    room = chance.randint(300, 1500)
    starts = [at for at, message in enumerate(whole.messages) if message.role in ("user", "assistant")]
    kept = (
        [each for at, each in enumerate(whole.messages) if at >= start or each.role == "system"] for start in starts
    )
    fitting = [each for each in (rendered(replace(whole, messages=each)) for each in kept) if len(each.tokens) <= room]
    assert Truncation(whole, rendered).fitting(room) in fitting[:3]


def test_truncation_tokenises_each_message_only_a_few_times(vocabulary, tokenised):
    whole = long_conversation(random.Random(0), 2000)
    room = len(render(whole, vocabulary).tokens) * 9 // 10
    once = sum(tokenised)
    assert room - 200 < len(Truncation(whole, partial(render, vocabulary=vocabulary)).fitting(room).tokens) <= room
    assert sum(tokenised) - once < 6 * once  # A plain bisection would take 12.


def test_a_small_request_passes_large_ones_that_are_stuck(server, monkeypatch):
    release = threading.Event()
    stuck = []
    refuse_beyond = Vocabulary.refuse_beyond

    def slowly(self, most, pieces):
        pieces = list(pieces)
        if HUGE.strip() in pieces:
            stuck.append(release.wait(60))
        refuse_beyond(self, most, pieces)

    monkeypatch.setattr(Vocabulary, "refuse_beyond", slowly)
    with ThreadPoolExecutor(40) as pool:  # more than asyncio has threads
        large = [
            pool.submit(server.post, "/chat", {"messages": [{"role": "user", "content": HUGE}]}) for _ in range(40)
        ]
        eventually(lambda: server.service.drain.open_requests == 40)
        assert server.chat().choices[0].message.content == "Fine."
        assert stuck == []
        release.set()
    assert {each.result().status_code for each in large} == {400}


async def test_a_key_leaves_the_others_a_thread_of_the_large_request_pool_and_may_queue_only_so_much(monkeypatch):
    monkeypatch.setattr(thread_pool, "_THREADS", 1)
    pool = thread_pool.LargeRequestPool()
    release = threading.Event()

    async def request(owner):
        with pool.serving(owner):
            thread_pool.weigh(thread_pool.MOST_WAITING_BYTES // 3 + 1)
            return await thread_pool.run(lambda: release.set() if owner == "b" else release.wait(20))

    *waited, refused, _ = await asyncio.gather(*map(request, "aaaab"), return_exceptions=True)
    assert waited == [True] * 3
    assert isinstance(refused, Overloaded)


def test_a_small_file_of_many_pixels_takes_the_large_request_pool(server, monkeypatch):
    threads = []
    decode = images.decode
    monkeypatch.setattr(
        images, "decode", lambda *given: threads.append(threading.current_thread().name) or decode(*given)
    )
    for side in (100, 2100):
        url = data_url(encoded(Image.new("L", (side, side))))
        server.chat(messages=[{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}])
    assert [name.startswith("large-request") for name in threads] == [False, True]
