"""Settle how a request is decoded, and refuse what that way of decoding cannot honour."""

import secrets
from dataclasses import replace

from serve_app.checkpoints.checkpoint import ModelInfo
from serve_app.conversation import Options
from serve_app.errors import InvalidRequest
from serve_app.generation.model_names import split_model_name
from serve_app.jobs import Decoding, SamplingParams
from serve_app.settings.schema import Settings

_MAX_BIAS = 100
_MAX_PENALTY = 2


def settle(options: Options, settings: Settings, model_info: ModelInfo) -> Options:
    """With the server's defaults filled in, and without whatever the chosen decoding ignores."""
    sampling = _with_defaults(options.sampling, settings, model_info)
    sampling = replace(sampling, decoding=_choose(options, settings))
    _check_canvas(sampling, model_info)
    if options.max_tokens is not None and sampling.min_tokens > options.max_tokens:
        raise InvalidRequest("min_tokens is above the reply's token limit.", "min_tokens")
    if options.max_tokens == 0:
        sampling = _without_penalties(sampling)
    elif sampling.decoding == "causal":
        _check_penalties(sampling, model_info)
    elif sampling.logit_bias:
        raise InvalidRequest('logit_bias is not supported under diffusion. Send "decoding": "causal".', "logit_bias")
    else:
        sampling = _without_penalties(sampling)

    options = replace(options, sampling=sampling)
    if sampling.decoding != "causal" or "prediction" not in (sampling.draft_sources or ()):
        options = replace(options, prediction="")
    if sampling.read_only:
        width = sampling.canvas_length or model_info.canvas_length
        options = replace(options, max_tokens=min(options.max_tokens or width, width), lists_every_token=True)
    return options


def refuse_beside_a_grammar(sampling: SamplingParams) -> None:
    """These would take the reply's tokens or its end out of the grammar's hands."""
    if sampling.seed_canvas or sampling.read_only:
        raise InvalidRequest("A seeded or read-only canvas cannot be held to a schema or a tool.", "vllm_xargs")
    for name in ("min_tokens", "ignore_eos"):
        if getattr(sampling, name):
            raise InvalidRequest(f"{name} cannot be combined with a schema, a forced call or a strict tool.", name)


def _with_defaults(sampling: SamplingParams, settings: Settings, model_info: ModelInfo) -> SamplingParams:
    if sampling.seed is None:
        sampling = replace(sampling, seed=secrets.randbits(63) if sampling.temperature else 0)
    if sampling.late_confidence_threshold is None:
        sampling = replace(sampling, late_confidence_threshold=settings.late_confidence_threshold)
    if sampling.temperature_schedule is None:
        sampling = replace(sampling, temperature_schedule=settings.temperature_schedule)
    if sampling.draft_sources is None:
        sampling = replace(sampling, draft_sources=tuple(settings.draft_sources))
    if not sampling.ignore_eos:  # The model's own stop tokens keep their meaning, whoever else lists them.
        others = set(sampling.stop_token_ids) - set(model_info.stop_tokens)
        sampling = replace(sampling, stop_token_ids=tuple(others))
    return sampling


def _without_penalties(sampling: SamplingParams) -> SamplingParams:
    return replace(sampling, logit_bias=(), frequency_penalty=0, presence_penalty=0, repetition_penalty=1)


def _choose(options: Options, settings: Settings) -> Decoding:
    sampling = options.sampling
    named = sampling.decoding or split_model_name(options.model)[1]
    if sampling.seed_canvas or sampling.read_only:
        if named == "causal" or options.max_tokens == 0:
            raise InvalidRequest("A seed canvas or a read-only canvas needs diffusion, and a token.", "vllm_xargs")
        return "diffusion"
    if options.max_tokens == 0:  # Nothing is decoded, and this way runs no canvas.
        return "causal"
    if chosen := named or settings.decoding:
        return chosen
    # Clients that score a prompt ask for one token too, which would cost them a whole canvas.
    scores_its_prompt = options.echoes_scores
    return "causal" if options.prediction or scores_its_prompt else "diffusion"


def _check_canvas(sampling: SamplingParams, model_info: ModelInfo) -> None:
    width = sampling.canvas_length or model_info.canvas_length
    if width > model_info.canvas_length:
        raise InvalidRequest(f"canvas_length may be at most {model_info.canvas_length}.", "canvas_length")
    seed = sampling.seed_canvas
    if seed is None:
        return
    if len(seed.tokens) != width:
        found = f"It has {len(seed.tokens)}, and the canvas is {width} wide; diffusion_canvas_length narrows it."
        raise InvalidRequest(f"diffusion_seed_canvas needs a token for each position. {found}", "vllm_xargs")
    if max(seed.tokens) >= model_info.vocabulary_size:
        message = f"diffusion_seed_canvas: token ids must be below {model_info.vocabulary_size}."
        raise InvalidRequest(message, "vllm_xargs")
    if max(seed.pinned, default=0) >= width:
        raise InvalidRequest(f"diffusion_pinned: positions must be below the canvas's width, {width}.", "vllm_xargs")


def _check_penalties(sampling: SamplingParams, model_info: ModelInfo) -> None:
    for name in ("frequency_penalty", "presence_penalty"):
        if abs(getattr(sampling, name)) > _MAX_PENALTY:
            raise InvalidRequest(f"{name} must be from -{_MAX_PENALTY} to {_MAX_PENALTY}.", name)
    if not 0.01 <= sampling.repetition_penalty <= 100:
        raise InvalidRequest("repetition_penalty must be from 0.01 to 100.", "repetition_penalty")
    for token, bias in sampling.logit_bias:
        if not 0 <= token < model_info.vocabulary_size:
            raise InvalidRequest(
                f"logit_bias: token ids must be from 0 to {model_info.vocabulary_size - 1}.", "logit_bias"
            )
        if abs(bias) > _MAX_BIAS:
            raise InvalidRequest(f"logit_bias: a bias must be from -{_MAX_BIAS} to {_MAX_BIAS}.", "logit_bias")
