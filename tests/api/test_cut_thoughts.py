"""A thought that the token limit cuts off, in every protocol."""

import pytest

CUT = "<|channel>thought\nOaks live long"
QUESTION = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def limit(server, vocabulary):
    """Cuts each of two replies at the end of `CUT`."""
    server.model.say(*[CUT + ", and yews longer.<turn|>"] * 2)
    return len(vocabulary.encode_raw(CUT))


def test_chat_answers_with_it(server, limit):
    (choice,) = server.chat(max_tokens=limit).choices
    assert choice.message.content == "Oaks live long"
    assert choice.finish_reason == "length"
    deltas = [chunk.choices[0].delta for chunk in server.chat(max_tokens=limit, stream=True)]
    assert "".join(delta.content or "" for delta in deltas) == "Oaks live long"


def test_it_is_no_answer_where_a_grammar_says_what_one_is(server, limit):
    (choice,) = server.chat(max_tokens=limit, extra_body={"guided_choice": ["yes", "no"]}).choices
    assert not choice.message.content


def test_messages_answers_with_it(server, limit):
    with server.anthropic.messages.stream(model="any", max_tokens=limit, messages=QUESTION) as stream:
        streamed = stream.get_final_message()
    for message in (streamed, server.message(max_tokens=limit)):
        assert [block.text for block in message.content] == ["Oaks live long"]
        assert message.stop_reason == "max_tokens"


def test_responses_answers_with_it(server, limit):
    *_, last = server.respond(max_output_tokens=limit, stream=True)
    for response in (last.response, server.respond(max_output_tokens=limit)):
        assert [item.type for item in response.output] == ["message"]
        assert response.output_text == "Oaks live long"
        assert response.status == "incomplete"


def test_it_is_no_answer_when_the_client_asked_for_thinking_and_the_budget_is_spent(server, vocabulary):
    server.model.say("<|channel>thought\nabcdefghij", CUT + ", and yews longer.<turn|>")
    limit = 13 + len(vocabulary.encode_raw(CUT))
    body = {"messages": QUESTION, "reasoning": {"max_tokens": 12}, "max_tokens": limit}
    message = server.post("/chat", body).json()["choices"][0]["message"]
    assert message["reasoning"] == "abcOaks live long"
    assert message["content"] == ""
