"""How much memory a checkpoint needs, worked out before it is downloaded. A test holds this to the dry run's count."""

from dataclasses import dataclass, replace
from math import gcd
from typing import Any

from serve_app.checkpoints.adapter import MODES
from serve_app.checkpoints.adapter_set import slot_count
from serve_app.checkpoints.formats import FORMATS

GIB = 2**30
_ITEM_BYTES = {"float32": 4}
_HALF_BYTES = 2
# What torch's allocator holds on to between the weights, and scales that are widened to one for each row, as a share of
# the weights. A test holds it to the dry run's count.
_ALLOCATOR_SLACK = 0.033
_RANK_SLACK_BYTES = GIB // 6  # A rank's tensors are smaller, and leave more between them.
_ROUNDING_TOKENS = 112  # of the sliding layers. They make up for the part pages, and those that are being copied.


@dataclass(frozen=True)
class CacheShape:
    full_numbers: int  # that a token takes in the full layers together
    sliding_numbers: int
    window: int
    canvas_length: int
    context_length: int
    full_heads: int  # of keys
    sliding_heads: int

    @classmethod
    def of(cls, config: dict[str, Any]) -> "CacheShape":
        text = config["text_config"]
        full_layers = (text.get("layer_types") or []).count("full_attention")
        rope = (text.get("rope_parameters") or {}).get("full_attention") or {}
        head_dim = text.get("global_head_dim", 2 * text["head_dim"])
        key_dim = int(head_dim * rope.get("partial_rotary_factor", 1))  # The rest of a key is its value.
        sliding_heads = text.get("num_key_value_heads", text["num_attention_heads"])
        full_heads = text.get("num_global_key_value_heads") or 1
        return cls(
            full_numbers=full_layers * full_heads * (key_dim + head_dim),
            sliding_numbers=(text["num_hidden_layers"] - full_layers) * sliding_heads * 2 * text["head_dim"],
            window=text.get("sliding_window") or 0,
            canvas_length=config["canvas_length"],
            context_length=text["max_position_embeddings"],
            full_heads=full_heads,
            sliding_heads=sliding_heads,
        )

    def over(self, ranks: int) -> "CacheShape":
        """On all the ranks together. Where there are more of them than key heads, several hold each head."""
        full = self.full_numbers * ranks // gcd(self.full_heads, ranks)
        sliding = self.sliding_numbers * ranks // gcd(self.sliding_heads, ranks)
        return replace(self, full_numbers=full, sliding_numbers=sliding)

    def bytes_for(self, tokens: int, item_bytes: int) -> int:
        sliding = self.sliding_numbers * (self.window + self.canvas_length + _ROUNDING_TOKENS)
        return item_bytes * (sliding + self.full_numbers * (tokens + self.canvas_length))

    def tokens_in(self, size: int, item_bytes: int) -> int:
        tokens = (size - self.bytes_for(0, item_bytes)) // max(item_bytes * self.full_numbers, 1)
        return min(max(tokens, 0), self.context_length)


@dataclass(frozen=True)
class Footprint:
    expert_parameters: int
    other_parameters: int
    dense_parameters: int  # those of the others that are in the layers' attention and dense MLP
    unsplit_parameters: int  # those that rank 0 holds whole: the vision tower, the routers and the conditioning
    cache: CacheShape
    adapter_numbers: int  # that one rank of one adapter's room takes
    dtype: str = "bfloat16"
    expert_format: str = "plain"
    stored_bytes: int | None = None  # of a quantised checkpoint, which may have quantised more than its experts
    dense_quantization: str | None = None
    adapter_ranks: int = 0  # of all the room together
    ranks: int = 1  # of tensor parallelism

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Footprint":
        """In bfloat16."""
        return cls(*_count_parameters(config), CacheShape.of(config), _count_adapter_numbers(config))

    @property
    def download_bytes(self) -> int:
        return self.stored_bytes or self.parameters * self.item_bytes("auto")

    @property
    def parameters(self) -> int:
        return self.expert_parameters + self.other_parameters

    def with_dense(self, quantization: str | None) -> "Footprint":
        return replace(self, dense_quantization=quantization)

    def under(self, settings: Any) -> "Footprint":
        """The server's settings, or the engine's options of the same names."""
        ranks = slot_count(settings.max_adapters) * settings.max_adapter_rank
        return replace(
            self.with_dense(settings.dense_quantization), adapter_ranks=ranks, ranks=settings.tensor_parallel_size
        )

    @property
    def cache_of_all_ranks(self) -> CacheShape:
        return self.cache.over(self.ranks)

    def item_bytes(self, dtype: str) -> int:
        if dtype == "auto":
            dtype = self.dtype
        return _ITEM_BYTES.get(dtype, _HALF_BYTES)

    def reserved_bytes(self, quantization: str | None, dtype: str) -> int:
        """Of a replica's GPUs, once the weights are loaded, if each held as much as the fullest."""
        # Of an adapter's two factors, one is split and one is not.
        unsplit = (self.unsplit_parameters + self.adapter_ranks * self.adapter_numbers // 2) * self.item_bytes(dtype)
        more_for_ranks = (self.ranks - 1) * (unsplit + _RANK_SLACK_BYTES)
        return int((self.weight_bytes(quantization, dtype) + more_for_ranks) * (1 + _ALLOCATOR_SLACK))

    def weight_bytes(self, quantization: str | None = None, dtype: str = "auto") -> int:
        adapters = self.adapter_ranks * self.adapter_numbers * self.item_bytes(dtype)
        return self._base_bytes(quantization, dtype) + adapters

    def _base_bytes(self, quantization: str | None, dtype: str) -> int:
        plain = self.item_bytes(dtype)

        def bytes_per_weight(format: str | None) -> float:
            return FORMATS[format or "plain"].bytes_per_weight or plain

        stored = bytes_per_weight(self.expert_format)
        saved_on_dense = int(self.dense_parameters * (plain - bytes_per_weight(self.dense_quantization)))
        others = self.other_parameters * plain - saved_on_dense
        experts = int(self.expert_parameters * min(stored, bytes_per_weight(quantization)))
        if self.stored_bytes is None:
            return experts + others
        stored_others = max(self.stored_bytes - int(self.expert_parameters * stored), 0)
        others = min(others, stored_others)
        return min(experts + others, self.stored_bytes)  # Some of its experts may be narrower than the rest.


# google/diffusiongemma-26B-A4B-it, so that choosing a default needs no network
PUBLISHED = Footprint(
    expert_parameters=22_837_985_280,
    other_parameters=2_984_077_312,
    dense_parameters=1_645_445_120,
    unsplit_parameters=600_434_688,
    cache=CacheShape(
        full_numbers=6400,
        sliding_numbers=102_400,
        window=1024,
        canvas_length=256,
        context_length=262_144,
        full_heads=2,
        sliding_heads=8,
    ),
    adapter_numbers=3_702_656,
)


def _count_parameters(config: dict[str, Any]) -> tuple[int, int, int, int]:
    """As the first fields of a `Footprint`."""
    text = config["text_config"]
    vision = config.get("vision_config") or {}
    hidden = text["hidden_size"]
    layers = text["num_hidden_layers"]
    heads = text["num_attention_heads"]
    full_layers = (text.get("layer_types") or []).count("full_attention")
    sliding = 2 * (heads + text.get("num_key_value_heads", heads)) * text["head_dim"]
    full_head_dim = text.get("global_head_dim", 2 * text["head_dim"])
    full = (2 * heads + (text.get("num_global_key_value_heads") or 1)) * full_head_dim
    attention = (layers - full_layers) * sliding + full_layers * full
    mlp = 3 * text["intermediate_size"]
    dense = attention + layers * mlp
    conditioning_and_routers = mlp + layers * text["num_experts"]
    width = vision.get("hidden_size", 0)
    tower = vision.get("num_hidden_layers", 0) * (4 * width + 3 * vision.get("intermediate_size", 0))
    tower += 2 * vision.get("position_embedding_size", 0) + hidden
    experts = layers * text["num_experts"] * 3 * hidden * text["moe_intermediate_size"]
    unsplit = hidden * conditioning_and_routers + width * tower
    others = hidden * (text["vocab_size"] + dense) + unsplit
    return experts, others, hidden * dense, unsplit


def _count_adapter_numbers(config: dict[str, Any]) -> int:
    """Each module of a fused matrix has a rank of its own, which spans all that matrix's inputs and outputs."""
    text = config["text_config"]
    hidden = text["hidden_size"]
    heads = text["num_attention_heads"]
    inner = text["intermediate_size"]
    layers = text["num_hidden_layers"]
    full_layers = (text.get("layer_types") or []).count("full_attention")

    def attention(modules: int, kv_heads: int, head_dim: int) -> int:
        projected = (heads + (modules - 1) * kv_heads) * head_dim
        return modules * (hidden + projected) + heads * head_dim + hidden

    sliding = attention(3, text.get("num_key_value_heads", heads), text["head_dim"])
    full = attention(2, text.get("num_global_key_value_heads") or 1, text.get("global_head_dim", 2 * text["head_dim"]))
    mlp = 2 * (hidden + 2 * inner) + inner + hidden
    router = hidden + text["num_experts"]
    one_mode = (layers - full_layers) * sliding + full_layers * full + layers * (mlp + router) + mlp
    return len(MODES) * one_mode
