"""A Completions request as plans."""

from dataclasses import replace

from serve_app.api.completions.schema import CompletionRequest
from serve_app.api.shared.schema import MAX_CHOICES
from serve_app.api.shared.translation import refuse_fields
from serve_app.conversation import Caller, Options
from serve_app.errors import InvalidRequest
from serve_app.gemma.infill import Gap
from serve_app.generation.plan import Plan, Planner


async def plans_of(request: CompletionRequest, texts: list[str], planner: Planner, caller: Caller) -> list[Plan]:
    """`texts` are the request's prompts, spelt out if they came as tokens."""
    options = _options(request)
    form = request.form
    if request.suffix and form.has_answer_form:
        raise InvalidRequest("suffix cannot be combined with a schema or a grammar.", "suffix")
    if _fills_a_gap(request):
        gaps = [Gap(text, request.suffix or "") for text in texts]
        return [await planner.plan_gap(gap, replace(options, stop=gap.stops(options.stop)), caller) for gap in gaps]
    return [await planner.plan_raw(each, request.add_special_tokens, form, options, caller) for each in request.prompt]


def check(request: CompletionRequest, planner: Planner) -> None:
    refuse_fields(best_of=request.best_of > request.n, thinking_token_budget=request.thinking_token_budget >= 0)
    if len(request.prompt) * request.n > MAX_CHOICES:
        raise InvalidRequest(f"Prompts times n may be at most {MAX_CHOICES}.", "prompt")
    reads_prompt = request.echo or request.prompt_logprobs is not None
    if not request.max_tokens and not reads_prompt:
        raise InvalidRequest("max_tokens may be 0 only with echo or prompt_logprobs.", "max_tokens")
    if request.suffix and (reads_prompt or request.top_logprobs is not None or request.return_token_ids):
        cause = "the model is asked in other words, and its reply is trimmed"
        raise InvalidRequest(f"suffix cannot be combined with echo, token ids or log probabilities: {cause}.", "suffix")
    for prompt in request.prompt:
        if isinstance(prompt, list):
            planner.require_room(len(prompt))
            planner.check_tokens(prompt)


def _fills_a_gap(request: CompletionRequest) -> bool:
    """Editors send an empty suffix at the end of a file, but other clients send one as a neutral value."""
    if request.suffix == "":
        return not _needs_a_raw_prompt(request)
    return request.suffix is not None


def _needs_a_raw_prompt(request: CompletionRequest) -> bool:
    """Whether the request asks for something that filling a gap cannot give."""
    has_tokens = request.return_token_ids or any(isinstance(each, list) for each in request.prompt)
    scores = request.top_logprobs is not None or request.prompt_logprobs is not None
    sets_canvas = request.vllm_xargs.seed_canvas is not None or request.vllm_xargs.diffusion_read_only
    return has_tokens or scores or sets_canvas or request.echo or request.form.has_answer_form


def _options(request: CompletionRequest) -> Options:
    prompt_logprobs = request.prompt_logprobs
    if request.scores_echo:  # The prompt is scored once, with enough alternatives for both fields.
        prompt_logprobs = max(prompt_logprobs or 0, request.top_logprobs or 0)
    sampling = request.sampling_params(top_logprobs=request.top_logprobs, prompt_logprobs=prompt_logprobs)
    return request.options(
        sampling,
        max_tokens=request.max_tokens,
        lists_every_token=request.scores_echo or request.return_token_ids,
        echoes_scores=request.scores_echo,
    )
