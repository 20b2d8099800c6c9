"""A verdict as the answer to a System One question."""

from serve_app.api.decisions import schema
from serve_app.conversation import JsonObject
from serve_app.generation.decisions import Verdict


def answer_of(asked: schema.Asked, verdict: Verdict) -> JsonObject:
    match asked:
        case schema.Noul():
            return {"type": "noul", "noul": verdict.probabilities[0]}
        case schema.ChoiceQuestion():
            return _choice(asked, verdict)
        case schema.ScoreQuestion():
            return _score(asked, verdict)


def _choice(asked: schema.ChoiceQuestion, verdict: Verdict) -> JsonObject:
    probabilities = dict(zip(asked.criteria, verdict.probabilities, strict=True))
    likeliest = max(probabilities, key=lambda name: probabilities[name])
    return {"type": "choice", "confidence": verdict.confidence, "probabilities": probabilities, "choice": likeliest}


def _score(asked: schema.ScoreQuestion, verdict: Verdict) -> JsonObject:
    legend = {str(level): meaning for level, meaning in enumerate(asked.criteria)}
    expected = sum(level * probability for level, probability in enumerate(verdict.probabilities))
    return {
        "type": "score",
        "confidence": verdict.confidence,
        "probabilities": dict(zip(legend, verdict.probabilities, strict=True)),
        "score": expected,
        "legend": legend,
    }
