"""Whether a checkpoint fits some memory, and how long a request the rest would hold."""

from dataclasses import dataclass
from typing import NamedTuple

import psutil

from serve_app.checkpoints.footprint import GIB, Footprint
from serve_app.checkpoints.formats import QUANTIZATIONS

PROMISED_TOKENS = 32_000
FEWEST_TOKENS = 1000  # A replica with less would be of no use.
CUDA_BYTES = 5 * GIB // 8  # an allowance for a process's context and libraries, which come before any tensor
_NCCL_BYTES = GIB // 2  # an allowance for its buffers and kernels
# For the graphs, a prefill chunk and the vision tower. At the default settings the dry run counts 1.4 GiB of them.
WORKING_BYTES = 5 * GIB // 2
CACHE_SHARE = 0.95  # of what is left
_PLANNED_BATCH = 128
_REQUEST_BYTES = 2**21  # for the canvas that it keeps between its turns
_DEFAULT_CHUNK = 2048
_MOST_CARDS = 8  # of one node
_ROW_BYTES = 2**17  # of working memory, for each row of a pass at the published widths
_HOST_SHARE = 0.2  # of a memory that the GPU shares with the host, which has no swap to speak of


def working_bytes(max_batch_size: int, prefill_chunk: int) -> int:
    """What the KV cache must leave free on a card. Of a pass's rows, only the prompts' depend on the settings."""
    more_rows = max(prefill_chunk - _DEFAULT_CHUNK, 0)
    more_requests = max(max_batch_size - _PLANNED_BATCH, 0)
    return WORKING_BYTES + more_rows * _ROW_BYTES + more_requests * _REQUEST_BYTES


def context_bytes(ranks: int) -> int:
    """What each process takes of its card before it loads a weight."""
    if ranks == 1:
        return CUDA_BYTES
    return CUDA_BYTES + _NCCL_BYTES


def unified_free_bytes(available: int | None = None) -> int:
    """For a DGX Spark. CUDA's own figure leaves out the page cache, which reading the weights has just filled."""
    host = psutil.virtual_memory()
    if available is None:
        available = host.available
    return max(available - int(_HOST_SHARE * host.total), 0)


class Holding(NamedTuple):
    """What a replica has of a card. It reports this once, and its passes take more memory later."""

    most_bytes: int  # that it could come to hold
    free_without: int  # beside the programs that were there when it started


@dataclass(frozen=True)
class MemoryBudget:
    """The memory that one replica can have. On cards it is what is free before the replica starts."""

    total_bytes: int
    cards: int = 0  # 0 for a CPU
    working_bytes: int = WORKING_BYTES

    def context(self, footprint: Footprint, quantization: str | None, dtype: str) -> int:
        """The longest request that the cards would hold."""
        left = self.total_bytes - self._before_the_cache(footprint, quantization, dtype)
        return footprint.cache_of_all_ranks.tokens_in(int(CACHE_SHARE * left), footprint.item_bytes(dtype))

    def fits(self, footprint: Footprint, quantization: str | None, dtype: str, tokens: int = FEWEST_TOKENS) -> bool:
        if not self.cards:
            return footprint.weight_bytes(quantization, dtype) <= self.total_bytes
        return self.context(footprint, quantization, dtype) >= min(tokens, footprint.cache.context_length)

    def fitting(self, footprint: Footprint, dtype: str, tokens: int = FEWEST_TOKENS) -> list[str | None]:
        """Lightest first."""
        return [each for each in QUANTIZATIONS if self.fits(footprint, each, dtype, tokens)]

    def shortage(
        self, footprint: Footprint, quantization: str | None, dtype: str, tokens: int = FEWEST_TOKENS
    ) -> str | None:
        """Unless it fits, words that go on from the checkpoint's name and say what would."""
        if self.fits(footprint, quantization, dtype, tokens):
            return None
        weights = footprint.weight_bytes(quantization, dtype)
        needs = f"it needs {weights / GIB:.1f} GiB for its weights"
        memory = f"{self.total_bytes / GIB:.1f} GiB of memory"
        if self.cards:
            cache = footprint.cache_of_all_ranks.bytes_for(tokens, footprint.item_bytes(dtype)) / CACHE_SHARE
            more = self._before_the_cache(footprint, quantization, dtype) - weights + cache
            needs += f" and {more / GIB:.1f} GiB to work in with {tokens:,} tokens"
            memory = f"{self.total_bytes / GIB:.1f} GiB of free GPU memory"
        return f"does not fit: {needs}, and a replica has {memory}. {self._way_out(footprint, dtype, tokens)}"

    def _before_the_cache(self, footprint: Footprint, quantization: str | None, dtype: str) -> int:
        beside_the_weights = context_bytes(footprint.ranks) + self.working_bytes
        return footprint.reserved_bytes(quantization, dtype) + self.cards * beside_the_weights

    def _way_out(self, footprint: Footprint, dtype: str, tokens: int) -> str:
        for each in dict.fromkeys([dtype, "bfloat16"]):
            fitting = self.fitting(footprint, each, PROMISED_TOKENS) or self.fitting(footprint, each, tokens)
            if not fitting:
                continue
            changes = {}
            if lightest := fitting[0]:
                changes["quantization"] = lightest
            if each != dtype:
                changes["dtype"] = each
            words = " and ".join(f"{name} to {value}" for name, value in changes.items())
            flags = " ".join(f"--set {name}={value}" for name, value in changes.items())
            advice = f"Set {words} (`{flags}`)"
            if lightest == "nvfp4":
                advice += ", or name an NVFP4 or int4 checkpoint"
            return advice
        least_gib = footprint.weight_bytes("nvfp4", "bfloat16") / GIB
        smallest = f"Even with quantization: nvfp4 the weights take {least_gib:.1f} GiB"
        if not self.cards:
            return f"{smallest}, so use a machine with more memory"
        if not footprint.dense_quantization and self.fits(footprint.with_dense("fp8"), "nvfp4", "bfloat16", tokens):
            return f"{smallest}, so quantise more of them (`--set quantization=nvfp4 --set dense_quantization=fp8`)"
        if footprint.ranks > 1:
            return f"{smallest}, so use larger cards, or raise tensor_parallel_size"
        for cards in range(self.cards + 1, _MOST_CARDS + 1):
            spread = MemoryBudget(self.total_bytes // self.cards * cards, cards, self.working_bytes)
            if spread.fits(footprint, "nvfp4", dtype, tokens):
                flags = f"--set quantization=nvfp4 --set gpus_per_replica={cards}"
                return f"{smallest}, so use a larger card, or {cards} of these (`{flags}`)"
        return f"{smallest}, so use a larger card. The CPU is far slower (`--device cpu`)"
