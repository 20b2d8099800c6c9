"""Images to embeddings, through the checkpoint's own vision tower as transformers runs it."""

from typing import Any

import torch
from torch import Tensor

from serve_app.jobs import DecodedImage


class Vision:
    def __init__(self, tower: Any, projection: Any, device: torch.device, image_settings: dict[str, Any]) -> None:
        self._tower = tower
        self._projection = projection
        self._device = device
        self._image_settings = image_settings
        self._processor: Any = None

    def prepare(self) -> None:
        """Not done while loading, since a machine that only runs the tools may lack Pillow."""
        from transformers import Gemma4ImageProcessorPil

        self._processor = self._processor or Gemma4ImageProcessorPil(**self._image_settings)

    def embed(self, image: DecodedImage) -> Tensor:
        """[the image's tokens, hidden]"""
        from PIL import Image

        self.prepare()
        pixels = Image.frombytes("RGB", (image.width, image.height), image.rgb)
        inputs = self._processor(pixels, do_resize=False, return_tensors="pt").to(self._device)
        seen = self._tower(pixel_values=inputs["pixel_values"], pixel_position_ids=inputs["image_position_ids"])
        return self._projection(seen.last_hidden_state).reshape(image.token_count, -1)
