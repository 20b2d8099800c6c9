"""Which tokens a reply's usage counts."""

from tests.support.scripts import Q, calling

HI = {"messages": [{"role": "user", "content": "Hi"}]}


def test_padding_counts_only_where_it_is_a_part_of_the_reply(server):
    for fields, count in [
        ({}, 3),
        ({"decoding": "causal"}, 5),
        ({"ignore_eos": True}, 5),
        ({"vllm_xargs": {"diffusion_read_only": True}}, 5),
    ]:
        server.model.say("a<pad><pad>b<turn|>")
        assert server.post("/chat", HI | fields).json()["usage"]["completion_tokens"] == count, fields


def test_reasoning_tokens_are_those_of_a_thought_that_is_shown(server, vocabulary):
    thought = "<|channel>thought\n123"
    for effort, count in (("low", len(vocabulary.encode_raw(thought))), ("none", 0)):
        server.model.say(f"{thought}<channel|>Yes.<turn|>")
        assert server.chat(reasoning_effort=effort).usage.completion_tokens_details.reasoning_tokens == count


def test_a_prompt_that_is_tried_again_counts_once(server):
    server.model.cached_tokens = 3
    server.model.say("<turn|>", calling("f", f"a:{Q}b{Q}"))
    usage = server.chat(tools=[{"name": "f"}]).usage
    first, _ = server.model.jobs
    assert usage.prompt_tokens == len(first.tokens)
    assert usage.prompt_tokens_details.cached_tokens == 3
