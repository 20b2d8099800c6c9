"""Load a checkpoint through transformers and accelerate."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors import SafetensorError
from torch import Tensor
from transformers import DiffusionGemmaConfig, DiffusionGemmaForBlockDiffusion

from serve_app.checkpoint import Checkpoint
from serve_app.engine.decoding.config import DenoisingConfig
from serve_app.engine.loading.assembly import assemble
from serve_app.engine.loading.placement import activation_dtype, device_map, devices_for
from serve_app.engine.loading.source import Source
from serve_app.engine.loading.tensor_files import TensorFiles
from serve_app.engine.model.vision import Vision
from serve_app.engine.model.weights import Weights
from serve_app.engine.options import EngineOptions
from serve_app.errors import StartupError


@dataclass(frozen=True)
class LoadedModel:
    weights: Weights
    denoising: DenoisingConfig
    vision: Vision | None = None
    tokenizer_file: Path | None = None  # for grammars


def load(checkpoint: Checkpoint, options: EngineOptions) -> LoadedModel:
    try:
        return _load(checkpoint, options)
    except torch.OutOfMemoryError:
        raise StartupError(
            "the weights do not fit the GPU: set quantization to fp8, or raise gpus_per_replica"
        ) from None
    except (OSError, SafetensorError) as error:
        raise StartupError(f"model: the weights cannot be read: {str(error).partition(chr(10))[0]}") from None


def _load(checkpoint: Checkpoint, options: EngineOptions) -> LoadedModel:
    quantize = options.quantization == "fp8"
    devices, dtype = devices_for(options), weight_dtype(checkpoint, options)
    if quantize or checkpoint.config().get("quantization_config"):
        with init_empty_weights(include_buffers=False):
            model = DiffusionGemmaForBlockDiffusion._from_config(_config(checkpoint), dtype=dtype)
        tensors: Mapping[str, Tensor] = TensorFiles(checkpoint.weights_folder())
    else:
        model = load_reference(checkpoint, options)
        tensors = model.state_dict()
    source = Source(tensors, dtype, activation_dtype(dtype, devices[0], options.kernels), devices[0])
    weights = assemble(model, source, devices, quantize)
    names = ("vision_tower", "embed_vision")
    tower, projection = (
        _filled(getattr(model.model.encoder, name), source.under(f"model.encoder.{name}")) for name in names
    )
    vision = Vision(tower, projection, source.device, checkpoint.image_settings())
    return LoadedModel(weights, denoising_config(checkpoint), vision, checkpoint.find("tokenizer.json"))


def load_reference(checkpoint: Checkpoint, options: EngineOptions, offload: bool = False) -> Any:
    """The model as transformers runs it. With `offload`, what does not fit the GPU stays in the host's memory."""
    config = _config(checkpoint)
    model, report = DiffusionGemmaForBlockDiffusion.from_pretrained(
        checkpoint.weights_folder(),
        config=config,
        dtype=weight_dtype(checkpoint, options),
        device_map="auto" if offload else device_map(config.text_config.num_hidden_layers, devices_for(options)),
        output_loading_info=True,
    )
    if report["missing_keys"]:  # transformers would fill them with noise
        raise StartupError(f"model: the weights have no tensor {min(report['missing_keys'])}")
    return model


def share_weights(model: Any, kernels: str = "auto") -> Weights:
    """Our weights over a transformers model's own tensors, so that both fit on one card."""
    devices = list(dict.fromkeys(layer.layer_scalar.device for layer in model.model.decoder.layers))
    working_dtype = activation_dtype(model.dtype, devices[0], kernels)
    return assemble(model, Source(model.state_dict(), model.dtype, working_dtype, devices[0]), devices)


def denoising_config(checkpoint: Checkpoint) -> DenoisingConfig:
    facts = checkpoint.facts()
    return DenoisingConfig.of(
        checkpoint.json("generation_config.json", required=False), facts.canvas_length, facts.stop_tokens
    )


def weight_dtype(checkpoint: Checkpoint, options: EngineOptions) -> torch.dtype:
    config = checkpoint.config()
    stored = config.get("dtype") or config.get("torch_dtype") or "bfloat16"
    return getattr(torch, stored if options.dtype == "auto" else options.dtype)


def _filled(module: torch.nn.Module, source: Source) -> torch.nn.Module:
    module.load_state_dict({name: source.tensor(name) for name in module.state_dict()}, assign=True)
    return module.to(source.device).eval()


def _config(checkpoint: Checkpoint) -> Any:
    described = checkpoint.config()
    described.pop("quantization_config", None)  # We read such tensors ourselves.
    return DiffusionGemmaConfig.from_dict(described)
