"""Log probabilities in the forms of OpenAI and vLLM."""

from serve_app.api.http.encoded_json import Encoded, encoded
from serve_app.conversation import JsonObject
from serve_app.events import Logprob, PromptScored


def token_name(logprob: Logprob, as_id: bool) -> str:
    return f"token_id:{logprob.token}" if as_id else logprob.text


def logprob_entry(logprob: Logprob, as_ids: bool = False) -> JsonObject:
    def entry(each: Logprob) -> JsonObject:
        return {"token": token_name(each, as_ids), "logprob": each.logprob, "bytes": list(each.piece)}

    return entry(logprob) | {"top_logprobs": [entry(each) for each in logprob.top]}


def prompt_entries(scored: PromptScored, top_count: int) -> list[Encoded]:
    """vLLM's `prompt_logprobs`. Each position has its own token and the likeliest ones, keyed by token id."""

    def entry(logprob: Logprob) -> JsonObject | None:
        if logprob.logprob is None:
            return None
        ranked = [(logprob.rank, logprob), *enumerate(logprob.top[:top_count], 1)]
        return {
            str(each.token): {"logprob": each.logprob, "rank": rank, "decoded_token": each.text}
            for rank, each in ranked
        }

    return encoded(map(entry, scored.logprobs()))
