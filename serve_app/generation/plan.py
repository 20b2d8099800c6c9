"""All that can be decided, or refused, before a replica is asked."""

import hashlib
from array import array
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.conversation import Caller, Conversation, Image, Options
from serve_app.errors import ContextOverflow, InvalidRequest
from serve_app.gemma.constraints.grammar import OutputSpec, constrain
from serve_app.gemma.infill import Gap, MiddleParser
from serve_app.gemma.parsing.parser import Parser, RawParser, TokenParser
from serve_app.gemma.prompt.render import Prompt, encode_sections, render
from serve_app.gemma.prompt.tool_schema import check_size
from serve_app.gemma.vocabulary import Piece, Vocabulary
from serve_app.generation.attachments import load_attachments
from serve_app.generation.decoding import refuse_beside_a_grammar, settle
from serve_app.generation.images import ImageLoader
from serve_app.generation.model_names import ModelNames
from serve_app.generation.pdfs import PdfReader
from serve_app.generation.truncation import Truncation
from serve_app.jobs import DecodedImage, Job
from serve_app.settings.schema import Settings
from serve_app.utils import thread_pool

MAX_MESSAGES = 20_000
MAX_TOOLS = 1024
_DEFAULT_MAX_TOKENS = 32_768


@dataclass(frozen=True)
class Plan:
    job: Job
    session: str
    options: Options
    new_parser: Callable[[], TokenParser]
    limited_by_context: bool
    one_call: bool = False
    output_spec: OutputSpec | None = None
    holds_reply: bool = False  # until it has been validated, so that it can be tried again

    def as_choice(self, index: int) -> "Plan":
        """One of several replies to the same prompt, which is then read only once."""
        job = self.job.with_sampling(seed=(self.job.sampling.seed or 0) + index)
        return replace(self, job=replace(job, branch_points=(*job.branch_points, len(job.tokens))))


class Planner:
    """Rendering and compiling run on other threads, so that a huge request stalls no stream."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        self._settings = settings
        self.model_info = checkpoint.model_info()
        self.vocabulary = Vocabulary.of(checkpoint)
        self.context_length = min(
            settings.max_context_length or self.model_info.context_length, self.model_info.context_length
        )
        self._most = self.context_length - 1  # tokens of a prompt
        self._default_limit = (
            settings.default_max_completion_tokens or self.model_info.max_new_tokens or _DEFAULT_MAX_TOKENS
        )
        self.model_names = ModelNames(settings, checkpoint)
        self._image_margins = settings.image_convention == "google"
        self._images = ImageLoader(settings.image_hosts, checkpoint.image_settings(), self.context_length)
        self._pdfs = PdfReader(self.vocabulary, checkpoint.image_settings(), self.context_length)

    async def prompt(self, conversation: Conversation, options: Options, owner: str, most: int | None = None) -> Prompt:
        """Without `most` it is tokenised whole however long it is, for the routes that count."""
        await thread_pool.run(_check, conversation)
        conversation, images = await load_attachments(conversation, self._images, self._pdfs, owner)
        return await thread_pool.run(self._render, conversation, options, images, most)

    async def plan(self, conversation: Conversation, options: Options, caller: Caller) -> Plan:
        prompt = await self.prompt(conversation, options, caller.owner, self._most)
        tools = conversation.callable_tools
        self.require_room(len(prompt.tokens))
        arguments = conversation, prompt.opens_thought, self.vocabulary, self.model_info.stop_tokens
        output_spec = await thread_pool.run(constrain, *arguments)
        demanding = conversation.is_demanding
        parser = partial(Parser, self.vocabulary, tools, conversation.thinking, prompt.opens_thought, not demanding)
        if demanding:
            options = _without_stops(options)
        plan = await self._plan(prompt, options, caller, parser, output_spec)
        holds = output_spec is not None and not output_spec.exact and (demanding or not options.streams)
        return replace(plan, one_call=not conversation.tool_choice.parallel, holds_reply=holds)

    async def plan_raw(
        self, given: str | list[int], with_bos: bool, form: Conversation, options: Options, caller: Caller
    ) -> Plan:
        """`form` has no messages, and says only what the answer is held to."""
        encode = partial(self.vocabulary.encode_raw, with_bos=with_bos, most=self._most)
        tokens = await thread_pool.run(encode, given) if isinstance(given, str) else given
        if not tokens:
            raise InvalidRequest("The prompt is empty.", "prompt")
        self.require_room(len(tokens))
        self.check_tokens(tokens)
        # With no turns to go by, a later prompt is most likely to share the whole of this one.
        prompt = Prompt(tokens, branch_points=(len(tokens),), opening_length=self.model_info.canvas_length)
        check_size([form.answer_schema or {}])
        output_spec = await thread_pool.run(constrain, form, False, self.vocabulary, self.model_info.stop_tokens, False)
        if output_spec:
            options = _without_stops(options)
        plan = await self._plan(prompt, options, caller, partial(RawParser, self.vocabulary), output_spec)
        return replace(plan, holds_reply=output_spec is not None and not output_spec.exact)

    async def plan_gap(self, gap: Gap, options: Options, caller: Caller) -> Plan:
        if options.sampling.seed_canvas or options.sampling.read_only:
            raise InvalidRequest("A fill-in cannot have a seed canvas or be read-only.", "vllm_xargs")
        plan = await self.plan(gap.conversation, options, caller)
        return replace(plan, new_parser=partial(MiddleParser, self.vocabulary, gap))

    async def encode(self, sections: Sequence[Sequence[Piece | Image]]) -> tuple[Prompt, list[int]]:
        """The prompt, and where each section ends in it."""
        pieces = [piece for section in sections for piece in section]
        images = await self._images.load([piece for piece in pieces if isinstance(piece, Image)])
        for section in sections:  # Each may be a branch that has the context to itself.
            await thread_pool.run(self.vocabulary.refuse_beyond, self._most, section)
        return await thread_pool.run(encode_sections, sections, self.vocabulary, images, self._image_margins)

    def check_tokens(self, tokens: Sequence[int]) -> None:
        if max(tokens, default=0) >= self.model_info.vocabulary_size:
            raise InvalidRequest(f"Token ids must be below {self.model_info.vocabulary_size}.")

    def require_room(self, tokens: int) -> None:
        if tokens >= self.context_length:
            raise ContextOverflow.of(tokens, self._most)

    def _render(
        self, conversation: Conversation, options: Options, images: Mapping[Image, DecodedImage], most: int | None
    ) -> Prompt:
        check_size([conversation.answer_schema or {}, *(tool.parameters for tool in conversation.declared_tools)])
        rendered = partial(render, vocabulary=self.vocabulary, images=images, image_margins=self._image_margins)
        if not options.truncate:
            return rendered(conversation, most=most)
        room = self.context_length - min(options.max_tokens or self._default_limit, self.context_length // 8)
        return Truncation(conversation, partial(rendered, most=self._most)).fitting(room)

    async def _plan(
        self,
        prompt: Prompt,
        options: Options,
        caller: Caller,
        new_parser: Callable[[], TokenParser],
        output_spec: OutputSpec | None,
    ) -> Plan:
        options = settle(options, self._settings, self.model_info)
        sampling = options.sampling
        room = self.context_length - len(prompt.tokens)
        self.check_tokens([*sampling.logprob_token_ids, *sampling.stop_token_ids])
        if options.longest_prompt and len(prompt.tokens) > options.longest_prompt:
            message = f"truncate_prompt_tokens is not supported, and the prompt has {len(prompt.tokens)} tokens."
            raise InvalidRequest(f"{message} Shorten it yourself.", "truncate_prompt_tokens")
        constraint = None
        if output_spec:
            refuse_beside_a_grammar(sampling)
            on_incomplete = options.on_incomplete or self._settings.on_incomplete
            constraint = replace(output_spec.constraint, fails_if_incomplete=on_incomplete == "fail")
        prediction: tuple[int, ...] = ()
        if options.prediction:
            prediction = await thread_pool.run(self._predicted, options.prediction)
        wanted = self._default_limit if options.max_tokens is None else options.max_tokens
        job = Job(
            prompt.tokens,
            min(wanted, room),
            sampling,
            branch_points=prompt.branch_points,
            images=prompt.images,
            constraint=constraint,
            prediction=prediction,
        )
        job = caller.as_own(job)
        session = session_name(caller, prompt.tokens[: prompt.opening_length])
        return Plan(job, session, options, new_parser, limited_by_context=room < wanted, output_spec=output_spec)

    def _predicted(self, text: str) -> tuple[int, ...]:
        with suppress(ContextOverflow):
            self.vocabulary.refuse_beyond(self.context_length, [text])
            if len(tokens := self.vocabulary.encode([text])) <= self.context_length:
                return tuple(tokens)
        raise InvalidRequest(f"A prediction may have at most {self.context_length:,} tokens.", "prediction")


def _without_stops(options: Options) -> Options:
    """They would cut a valid answer short."""
    return replace(options, stop=(), sampling=replace(options.sampling, stop_token_ids=()))


def session_name(caller: Caller, opening: list[int]) -> str:
    """A client that does not name its conversation is known by the tokens that open it."""
    identity = caller.session.encode() if caller.session else array("i", opening).tobytes()
    return hashlib.sha256(identity).hexdigest()[:16]


def _check(conversation: Conversation) -> None:
    if len(conversation.messages) > MAX_MESSAGES:
        raise InvalidRequest(f"A conversation may have at most {MAX_MESSAGES:,} messages.", "messages")
    if len(conversation.declared_tools) > MAX_TOOLS:
        raise InvalidRequest(f"A request may have at most {MAX_TOOLS:,} tools.", "tools")
    choice = conversation.tool_choice
    names = {tool.name for tool in conversation.callable_tools}
    if missing := [name for name in choice.names or () if name not in names]:
        raise InvalidRequest(f"tool_choice names {missing[0]!r}, which is not among the tools.", "tool_choice")
    if choice.mode == "required" and not names:
        raise InvalidRequest("tool_choice requires a call, but there are no tools.", "tool_choice")
    if conversation.continue_final_message and conversation.has_answer_form:
        raise InvalidRequest("A final assistant message cannot be continued under an output schema.", "messages")
