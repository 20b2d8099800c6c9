"""Run tokens through the parser as the ingress does."""

from dataclasses import dataclass

from serve_app.conversation import Options
from serve_app.events import Called, Closed, Delta, Opened
from serve_app.gemma.parsing.parser import Parser
from serve_app.generation.plan import Plan
from serve_app.generation.reader import Reader
from serve_app.jobs import Block, Job


@dataclass
class Reading:
    reasoning: str
    content: str
    calls: list
    reason: str


def read(vocabulary, tokens, tools=(), thinking=True, cuts=(), stop=(), **parser_options):
    stops = set(vocabulary.encode_raw("<eos><turn|><|tool_response>"))
    tokens = vocabulary.encode_raw(tokens) if isinstance(tokens, str) else tokens
    tokens = tokens[: next((at + 1 for at, token in enumerate(tokens) if token in stops), None)]
    finish = "stop" if tokens and tokens[-1] in stops else "length"

    def parser():
        return Parser(vocabulary, tools, thinking, **parser_options)

    reader = Reader(Plan(Job([], len(tokens)), "", Options(stop=stop), parser, False), vocabulary)
    events = []
    ends = sorted({cut for cut in cuts if 0 < cut < len(tokens)} | {len(tokens)})
    for start, end in zip([0, *ends], ends, strict=False):
        if reader.reason is None:
            reader.read(Block(tokens[start:end], 1, True, 0, finish if end == len(tokens) else None))
            events += reader.parts.take()
    _check_boundaries(events)
    texts = {
        kind: "".join(e.text for e in events if isinstance(e, Delta) and e.kind == kind) for kind in ("thought", "text")
    }
    calls = [{"name": e.call.name, "arguments": e.call.arguments} for e in events if isinstance(e, Called)]
    return Reading(texts["thought"], texts["text"], calls, reader.reason)


def _check_boundaries(events):
    kind = None
    text = ""
    for event in events:
        assert kind == (event.kind if isinstance(event, Delta | Closed) else None)
        if isinstance(event, Opened):
            kind = event.kind
            text = ""
        elif isinstance(event, Delta):
            text += event.text
        elif isinstance(event, Closed):
            assert event.text == text
            kind = None
    assert kind is None
