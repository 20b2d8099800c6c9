"""Fill in the middle, on its three routes."""

import pytest

from tests.support.serving import frames

PREFIX = "def add(a, b):\n    "
SUFFIX = "\n\nprint(add(1, 2))\n"
WORDY = f"```python\n{PREFIX}total = a + b\n    return total{SUFFIX}```\nThat adds them.<turn|>"
OPENAI = {"prompt": PREFIX, "suffix": SUFFIX, "max_tokens": 200}
LLAMA = {"input_prefix": PREFIX, "input_suffix": SUFFIX}


def text_of(reply):
    (choice,) = reply.get("choices", [reply])
    return choice.get("text") or (choice.get("message") or choice.get("delta") or choice).get("content", "")


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"), [("/v1/completions", OPENAI), ("/v1/fim/completions", OPENAI), ("/infill", LLAMA)]
)
def test_only_the_middle_comes_back(server, path, body, stream, line_end):
    body = {key: each.replace("\n", line_end) if isinstance(each, str) else each for key, each in body.items()}
    first = "total = a + b"
    both = f"total = a + b{line_end}    return total"
    for stop, middle in (([], both), (["\n"], first), (["\r\n"], first), (["b\n "], "total = a + ")):
        server.model.say(WORDY)
        response = server.post(path, body | {"stream": stream, "stop": stop})
        assert "".join(map(text_of, frames(response) if stream else [response.json()])) == middle
    assert f"{PREFIX}<GAP>{SUFFIX}".replace("\n", line_end) in server.model.prompt


@pytest.mark.parametrize("suffix", ["", None, SUFFIX])
def test_tabby_finds_a_content_in_every_chunk(server, suffix):
    server.model.say("return a + b<turn|>")
    body = OPENAI | {"suffix": suffix, "model": "codestral-latest", "stream": True, "random_seed": 2**64 - 1}
    choices = [chunk["choices"][0] for chunk in frames(server.post("/v1/fim/completions", body))]
    assert "".join(choice["delta"]["content"] for choice in choices) == "return a + b"
    assert choices[-1]["finish_reason"] == "stop"


def test_an_empty_suffix_fills_in_at_the_end_of_the_file(server):
    server.model.say(f"```\n{PREFIX}return a + b\n```<turn|>")
    assert text_of(server.post("/v1/completions", OPENAI | {"suffix": ""}).json()) == "return a + b"
    assert f"{PREFIX}<GAP></FILE>" in server.model.prompt


@pytest.mark.parametrize(
    "fields",
    [
        {"suffix": None},
        {"echo": True},
        {"logprobs": 0},
        {"prompt_logprobs": 1},
        {"prompt": [70, 71]},
        {"guided_regex": "7+"},
        {"vllm_xargs": {"diffusion_read_only": True}, "max_tokens": 4},
    ],
)
def test_an_empty_suffix_is_neutral_beside_what_needs_a_raw_prompt(server, fields):
    assert server.post("/v1/completions", OPENAI | {"suffix": ""} | fields).status_code == 200
    assert "<GAP>" not in server.model.prompt


def test_llama_vim_gets_the_rate_of_reading_the_prompt(server):
    fields = ["timings/prompt_n", "timings/prompt_ms", "timings/prompt_per_second"]
    count, milliseconds, rate = server.post("/infill", LLAMA | {"response_fields": fields}).json().values()
    assert rate == pytest.approx(1000 * count / milliseconds)


def test_llama_cpps_fields(server, vocabulary):
    extra = [{"filename": "util.py", "text": "ONE = 1"}]
    server.model.say("a + b + ONE<turn|>")
    reply = server.post("/infill", LLAMA | {"prompt": "return ", "input_extra": extra, "n_predict": 5}).json()
    assert reply["content"] == "a + b"
    assert reply["stop"] is True
    assert reply["stop_type"] == "limit"
    assert reply["tokens_predicted"] == 5
    assert all(text in server.model.prompt for text in ("util.py:\nONE = 1", "    return <GAP>"))
    chosen = server.post("/infill", LLAMA | {"response_fields": ["content", "timings/predicted_n", "other"]}).json()
    assert chosen == {"content": "Fine.", "timings/predicted_n": len(vocabulary.encode_raw("Fine.<turn|>"))}
    for _ in range(2):
        server.post("/infill", LLAMA | {"seed": -1})
    server.post("/v1/fim/completions", OPENAI | {"random_seed": 7})
    first, second, mistrals = (job.sampling.seed for job in server.model.jobs[-3:])
    assert first != second
    assert mistrals == 7


def test_no_tokens_only_reads_the_other_files_into_the_cache(real):
    body = {"input_prefix": "", "input_suffix": "", "input_extra": [{"text": "x = 1\n" * 50}], "n_predict": 0}
    warming, typed = (real.post("/infill", each).json() for each in (body, body | LLAMA | {"n_predict": 1}))
    assert warming["content"] == ""
    assert warming["timings"]["steps"] == 0
    assert typed["tokens_cached"] > 300


@pytest.mark.parametrize("fields", [{"echo": True}, {"logprobs": 0}, {"prompt_logprobs": 1}])
def test_a_trimmed_reply_has_no_echo_or_scores(server, fields):
    assert server.post("/v1/completions", OPENAI | fields).json()["error"]["param"] == "suffix"
