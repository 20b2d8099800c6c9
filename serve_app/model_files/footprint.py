"""How much memory a checkpoint needs, worked out before it is downloaded. A test holds this to the dry run's count."""

from dataclasses import dataclass, replace
from typing import Any

GIB = 2**30
QUANTIZATIONS = (None, "fp8", "nvfp4")  # from the lightest
_BYTES = {"fp8": 1.003, "nvfp4": 0.566, "int4": 0.5625}  # for a parameter, with its share of the scales
_ITEM_BYTES = {"float32": 4}

CUDA_BYTES = GIB  # an allowance for what the driver and torch's libraries take of a card before any tensor
# For the graphs, a prefill chunk and the vision tower. At the default settings the dry run counts 1.4 GiB of them.
WORKING_BYTES = 5 * GIB // 2
_USEFUL_CACHE_BYTES = GIB  # A request of 32,000 tokens needs two thirds of this.


@dataclass(frozen=True)
class Footprint:
    expert_parameters: int
    other_parameters: int
    dense_parameters: int  # those of the others that are in the layers' attention and dense MLP
    dtype: str = "bfloat16"
    expert_format: str = "plain"
    stored_bytes: int | None = None  # of a quantised checkpoint, which may have quantised more than its experts
    dense_quantization: str | None = None

    @property
    def parameters(self) -> int:
        return self.expert_parameters + self.other_parameters

    def with_dense(self, quantization: str | None) -> "Footprint":
        return replace(self, dense_quantization=quantization)

    def weight_bytes(self, quantization: str | None = None, dtype: str = "auto") -> int:
        plain = _ITEM_BYTES.get(self.dtype if dtype == "auto" else dtype, 2)
        stored = _BYTES.get(self.expert_format, plain)
        others = self.other_parameters * plain
        others -= int(self.dense_parameters * (plain - _BYTES.get(self.dense_quantization or "", plain)))
        if self.stored_bytes is not None:
            others = min(others, max(self.stored_bytes - int(self.expert_parameters * stored), 0))
        return int(self.expert_parameters * min(stored, _BYTES.get(quantization or "", plain))) + others


# google/diffusiongemma-26B-A4B-it, so that choosing a default needs no network
PUBLISHED = Footprint(22_837_985_280, 2_984_077_312, 1_645_445_120)


@dataclass(frozen=True)
class Room:
    """The memory that one replica can have."""

    total_bytes: int
    cards: int = 0  # 0 for a CPU
    spare_bytes: int = 0  # that must be left for the KV cache

    @property
    def for_weights(self) -> int:
        return self.total_bytes - self.cards * (CUDA_BYTES + WORKING_BYTES) - self.spare_bytes

    @property
    def with_a_cache(self) -> "Room":
        return replace(self, spare_bytes=_USEFUL_CACHE_BYTES)

    def fitting(self, footprint: Footprint, dtype: str) -> list[str | None]:
        """The quantizations with which the weights fit, lightest first."""
        return [each for each in QUANTIZATIONS if footprint.weight_bytes(each, dtype) <= self.for_weights]

    def shortage(self, footprint: Footprint, quantization: str | None, dtype: str) -> str | None:
        """If the weights cannot fit, words that go on from the checkpoint's name and say what would."""
        weights = footprint.weight_bytes(quantization, dtype)
        if weights <= self.for_weights:
            return None
        working = f" and {(self.total_bytes - self.for_weights) / GIB:.1f} GiB to work in" if self.cards else ""
        memory = f"a replica has {self.total_bytes / GIB:.1f} GiB of {'GPU ' if self.cards else ''}memory"
        needs = f"it needs {weights / GIB:.1f} GiB for its weights{working}"
        return f"does not fit: {needs}, and {memory}. {self._way_out(footprint, dtype)}"

    def _way_out(self, footprint: Footprint, dtype: str) -> str:
        for each in dict.fromkeys([dtype, "bfloat16"]):
            if fitting := self.with_a_cache.fitting(footprint, each) or self.fitting(footprint, each):
                changes = [f"quantization to {fitting[0]}"] * bool(fitting[0]) + [f"dtype to {each}"] * (each != dtype)
                packed = ", or name an NVFP4 or int4 checkpoint" if fitting[0] == "nvfp4" else ""
                return f"Set {' and '.join(changes)}{packed}"
        smallest = footprint.weight_bytes("nvfp4", "bfloat16") / GIB
        more = "raise gpus_per_replica or use a larger card" if self.cards else "use a machine with more memory"
        return f"Even with quantization: nvfp4 the weights take {smallest:.1f} GiB, so {more}"


def count_parameters(config: dict[str, Any]) -> tuple[int, int, int]:
    """As the first fields of a `Footprint`."""
    text, vision = config["text_config"], config.get("vision_config") or {}
    hidden, layers, heads = text["hidden_size"], text["num_hidden_layers"], text["num_attention_heads"]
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
    return experts, hidden * (text["vocab_size"] + dense + conditioning_and_routers) + width * tower, hidden * dense
