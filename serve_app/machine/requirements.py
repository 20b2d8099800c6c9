"""What one replica asks of a machine."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from serve_app.checkpoints.checkpoint import PUBLISHED_MODEL, Checkpoint
from serve_app.checkpoints.footprint import PUBLISHED, Footprint
from serve_app.checkpoints.formats import QUANTIZATIONS
from serve_app.checkpoints.memory_budget import FEWEST_TOKENS, PROMISED_TOKENS, MemoryBudget, working_bytes
from serve_app.machine.gpus import Card

if TYPE_CHECKING:
    from serve_app.settings.schema import Settings


@dataclass(frozen=True)
class Requirements:
    name: str
    footprint: Footprint
    settings: "Settings"
    quantizations: tuple[str | None, ...]  # that it may be given, lightest first
    tokens: int  # of context, at the least

    @classmethod
    def of(cls, checkpoint: Checkpoint, settings: "Settings") -> "Requirements":
        return cls.of_named(checkpoint.name, checkpoint.footprint(), settings)

    @classmethod
    def of_named(cls, name: str, footprint: Footprint, settings: "Settings") -> "Requirements":
        footprint = footprint.under(settings)
        return cls(name, footprint, settings, (settings.quantization,), FEWEST_TOKENS)

    @classmethod
    def of_the_default(cls, settings: "Settings") -> "Requirements":
        """With no model named."""
        allowed = (settings.quantization,) if settings.quantization else QUANTIZATIONS
        tokens = min(settings.max_context_length or PROMISED_TOKENS, PROMISED_TOKENS)
        return cls(PUBLISHED_MODEL, PUBLISHED.under(settings), settings, allowed, tokens)

    @property
    def cards(self) -> int:
        if self.settings.device == "cpu":
            return 0
        return self.settings.cards_per_replica

    def budget_on(self, cards: tuple[Card, ...]) -> MemoryBudget:
        """The weights are spread evenly, so the fullest card decides."""
        settings = self.settings
        working = working_bytes(settings.max_batch_size, settings.prefill_chunk)
        return MemoryBudget(len(cards) * min(card.free_bytes for card in cards), len(cards), working)

    def fitting(self, budget: MemoryBudget) -> list[str | None]:
        fitting = budget.fitting(self.footprint, self.settings.dtype, self.tokens)
        return [each for each in self.quantizations if each in fitting]
