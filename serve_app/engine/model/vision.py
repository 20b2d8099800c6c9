"""Images to embeddings, through the checkpoint's own vision tower as transformers runs it."""

from typing import Any

import torch
from torch import Tensor

from serve_app.blocks import DecodedImage
from serve_app.engine.loading.assembly import Source


class Vision:
    def __init__(self, model: Any, source: Source, image_settings: dict[str, Any]) -> None:
        self._tower = _filled(model.model.encoder.vision_tower, source.under("model.encoder.vision_tower"))
        self._projection = _filled(model.model.encoder.embed_vision, source.under("model.encoder.embed_vision"))
        self._device = source.device
        self._image_settings = image_settings

    def embed(self, image: DecodedImage) -> Tensor:
        """[the image's tokens, hidden]"""
        # Imported here because a machine that only runs the tools may lack Pillow.
        from PIL import Image
        from transformers import Gemma4ImageProcessorPil

        pixels = Image.frombytes("RGB", (image.width, image.height), image.rgb)
        processor = Gemma4ImageProcessorPil(**self._image_settings)
        inputs = processor(pixels, do_resize=False, return_tensors="pt").to(self._device)
        seen = self._tower(pixel_values=inputs["pixel_values"], pixel_position_ids=inputs["image_position_ids"])
        return self._projection(seen.last_hidden_state).reshape(image.token_count, -1)


def _filled(module: torch.nn.Module, source: Source) -> torch.nn.Module:
    module.load_state_dict({name: source.tensor(name) for name in module.state_dict()}, assign=True)
    return module.to(source.device).eval()
