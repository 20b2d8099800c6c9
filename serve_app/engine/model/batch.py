"""The input of one forward pass, as flat tensors. Every row is one token of some request, and canvases come first."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from serve_app.engine.kernels.attention import AttentionMetadata
from serve_app.engine.kernels.sampler import SamplingMetadata
from serve_app.engine.model.weights import AttentionShape


@dataclass(frozen=True)
class CanvasState:
    """What one step of denoising hands to the next. It never leaves the device."""

    kept_tokens: Tensor  # [rows]: the drawn token where it was accepted, and -1 where noise takes its place
    conditioning: Tensor  # [rows, hidden]: the expected embedding, which is all that is needed of the last logits
    cooling: Tensor | None = None  # [rows, 2], as `cool` gives it, if any canvas of the pass follows its entropy

    @classmethod
    def blank(cls, rows: int, embedding: Tensor, follows_entropy: bool = False) -> "CanvasState":
        """A first step keeps nothing, and is conditioned on zeros."""
        kept_tokens = embedding.new_full((rows,), -1, dtype=torch.int32)
        cooling = embedding.new_zeros(rows, 2, dtype=torch.float32) if follows_entropy else None
        return cls(kept_tokens, embedding.new_zeros(rows, embedding.shape[1]), cooling)

    def __getitem__(self, rows: slice) -> "CanvasState":
        cooling = None if self.cooling is None else self.cooling[rows]
        return CanvasState(self.kept_tokens[rows], self.conditioning[rows], cooling)

    def clone(self) -> "CanvasState":
        cooling = None if self.cooling is None else self.cooling.clone()
        return CanvasState(self.kept_tokens.clone(), self.conditioning.clone(), cooling)


@dataclass(frozen=True)
class CanvasBatch:
    state: CanvasState
    sampling: SamplingMetadata
    entropy_bounds: Tensor  # [canvas rows]
    frozen_from: Tensor  # [canvas rows]: a row is frozen if its kept token is at least this
    follows_entropy: Tensor  # [canvas rows]: 0 or 1
    starts: Tensor  # [canvas rows]: the first row of each row's canvas
    stops: Tensor
    max_width: int

    def __len__(self) -> int:
        return len(self.starts)


@dataclass(frozen=True)
class ImageRows:
    is_image: Tensor  # [causal rows]
    embeddings: Tensor  # [causal rows, hidden]: where a row is an image's, what replaces its token's


@dataclass(frozen=True)
class ForwardBatch:
    token_ids: Tensor  # [rows]; on a canvas, the noise for positions that were not kept
    positions: Tensor  # [rows]; -1 for padding
    is_canvas: Tensor  # [rows]: 1 for the decoder's rows and 0 for the encoder's
    attention: dict[AttentionShape, AttentionMetadata]
    canvases: CanvasBatch
    images: ImageRows | None = None
    adapter_slots: Tensor | None = None  # [rows], if the model has adapters

    def for_layers_on(self, device: torch.device) -> "ForwardBatch":
        attention = {shape: metadata.to(device) for shape, metadata in self.attention.items()}
        slots = None if self.adapter_slots is None else self.adapter_slots.to(device)
        positions = self.positions.to(device)
        is_canvas = self.is_canvas.to(device)
        return replace(self, positions=positions, is_canvas=is_canvas, attention=attention, adapter_slots=slots)
