"""What the protocols call."""

from collections.abc import AsyncGenerator

from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.conversation import Caller, Conversation, Options
from serve_app.events import Event, GenerationStats
from serve_app.generation.decisions import Decider
from serve_app.generation.job_stream import Backend
from serve_app.generation.plan import Plan, Planner
from serve_app.generation.search import SearchLoop
from serve_app.generation.searxng import Searxng
from serve_app.generation.turn import TurnRunner
from serve_app.settings.schema import Settings

Events = AsyncGenerator[Event, None]


class Generator:
    def __init__(self, checkpoint: Checkpoint, settings: Settings, backend: Backend) -> None:
        self.planner = Planner(checkpoint, settings)
        self.decider = Decider(self.planner, backend, settings)
        self._settings = settings
        self._backend = backend
        self._searxng = Searxng(settings.search_url, settings.search_timeout_s) if settings.search_url else None

    @property
    def can_search(self) -> bool:
        return self._searxng is not None

    def run(self, plan: Plan, stats: GenerationStats) -> Events:
        """Closing the events stops the work."""
        return TurnRunner(plan, self.planner, self._backend, self._settings, stats).events()

    async def reply(
        self, conversation: Conversation, options: Options, caller: Caller, stats: GenerationStats
    ) -> Events:
        async def run_turn(conversation: Conversation, options: Options) -> Events:
            return self.run(await self.planner.plan(conversation, options, caller), stats)

        if options.web_search and self._searxng:
            loop = SearchLoop(run_turn, self._searxng, self._settings.max_search_rounds, stats)
            return loop.events(conversation, options)
        return await run_turn(conversation, options)
