"""Load a checkpoint. transformers gives the architecture and the vision tower; the tensors are read one at a time."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor
from transformers import DiffusionGemmaConfig, DiffusionGemmaForBlockDiffusion

from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.checkpoints.formats import FORMATS
from serve_app.checkpoints.memory_budget import working_bytes
from serve_app.engine.decoding.config import DenoisingConfig
from serve_app.engine.loading.adapters import Adapters
from serve_app.engine.loading.assembly import Recipe, assemble
from serve_app.engine.loading.inventory import Inventory
from serve_app.engine.loading.placement import activation_dtype, budget_on, device_map, devices_for
from serve_app.engine.loading.source import Shape, WeightSource
from serve_app.engine.loading.tensor_files import TensorFiles
from serve_app.engine.model.vision import Vision
from serve_app.engine.model.weights import Weights
from serve_app.engine.options import EngineOptions
from serve_app.engine.ranks import Ranks
from serve_app.errors import StartupError
from serve_app.utils.stages import begin_stage

logger = logging.getLogger(__name__)

_LONGEST_CAUSE = 300  # characters


@dataclass(frozen=True)
class LoadedModel:
    weights: Weights
    denoising: DenoisingConfig
    vision: Vision | None = None
    tokenizer_file: Path | None = None  # for grammars


def load(checkpoint: Checkpoint, options: EngineOptions, ranks: Ranks | None = None) -> LoadedModel:
    """With `ranks`, each of them loads its share."""
    ranks = ranks or Ranks()
    assert ranks.count == options.tensor_parallel_size
    dtype = weight_dtype(checkpoint, options)
    footprint = checkpoint.footprint().under(options)
    begin_stage(f"starting the {options.device} device")
    devices = devices_for(options, ranks.rank)
    working = working_bytes(options.max_batch_size, options.prefill_chunk)
    if shortage := budget_on(devices, working, ranks.count).shortage(footprint, options.quantization, options.dtype):
        raise checkpoint.repository.error(shortage)
    if options.fp4_activations:
        checkpoint.require_nvfp4()
    begin_stage("downloading the weights", is_timed=False)  # The hub's client has limits of its own.
    model = empty_model(_config(checkpoint), dtype)
    adapters = _adapters(checkpoint, model, options)
    if ranks.is_leader:
        for warning in adapters.warnings():
            logger.warning("%s", warning)
    activations = activation_dtype(dtype, devices[0], options.kernels)
    # A CPU that computes in float32 widens its dense weights once, unless 4 bits show that memory is short.
    formats = options.quantization or "plain", checkpoint.expert_format()
    is_packed = any(FORMATS[format].is_packed for format in formats)
    dense_dtype = dtype if is_packed else activations
    recipe = Recipe(
        activations,
        dense_dtype,
        options.quantization,
        options.dense_quantization,
        adapters,
        ranks,
        options.fp4_activations,
    )
    tensors = TensorFiles(checkpoint.tensor_files())
    begin_stage("loading the vision tower and the embedding")
    try:
        with ranks.ordering("load", checkpoint, options):  # Only now, so that just the leader downloads.
            weights, vision = read_weights(model, tensors, devices, recipe, checkpoint.image_settings())
    except torch.OutOfMemoryError:
        raise StartupError(
            "the GPU ran out of memory while loading. Stop other work, set quantization, or use more cards"
        ) from None
    return LoadedModel(weights, denoising_config(checkpoint), vision, checkpoint.find("tokenizer.json"))


def load_without_values(checkpoint: Checkpoint, options: EngineOptions) -> Weights:
    """Raises as `load` would for a wrong name, shape or type, but reads almost nothing and takes no memory."""
    dtype = weight_dtype(checkpoint, options)
    model = empty_model(_config(checkpoint), dtype)
    nowhere = [torch.device("meta")]
    activations = activation_dtype(dtype, torch.device(options.device), options.kernels)
    if options.fp4_activations:
        checkpoint.require_nvfp4()
    adapters = _adapters(checkpoint, model, options)
    recipe = Recipe(activations, activations, adapters=adapters, fp4_activations=options.fp4_activations)
    if checkpoint.has_weights_here:
        return read_weights(model, TensorFiles(checkpoint.tensor_files()), nowhere, recipe, {})[0]
    return assemble(model, WeightSource(model.state_dict(), shapes_of(model), dtype, nowhere[0]), nowhere, recipe)


def read_weights(
    model: Any,
    stored: Mapping[str, Tensor],
    devices: list[torch.device],
    recipe: Recipe,
    image_settings: dict[str, Any],
) -> tuple[Weights, Vision | None]:
    shapes = shapes_of(model)
    source = WeightSource(Inventory(stored, shapes), shapes, model.dtype, devices[0])
    if not recipe.ranks.is_leader:
        return assemble(model, source, devices, recipe), None
    encoder = model.model.encoder
    tower = _filled(encoder.vision_tower, source.under("model.encoder.vision_tower"))
    projection = _filled(encoder.embed_vision, source.under("model.encoder.embed_vision"))
    return assemble(model, source, devices, recipe), Vision(tower, projection, source.device, image_settings)


def load_reference(checkpoint: Checkpoint, options: EngineOptions, offload: bool = False) -> Any:
    """The model as transformers runs it. With `offload`, what does not fit the GPU stays in the host's memory."""
    config = _config(checkpoint)
    placement: str | dict[str, torch.device] = "auto"
    if not offload:
        placement = device_map(config.text_config.num_hidden_layers, devices_for(options))
    model, report = DiffusionGemmaForBlockDiffusion.from_pretrained(
        checkpoint.weights_folder(),
        config=config,
        dtype=weight_dtype(checkpoint, options),
        device_map=placement,
        output_loading_info=True,
    )
    if report["missing_keys"]:  # transformers would fill them with noise
        raise StartupError(f"model: the weights have no tensor {min(report['missing_keys'])}")
    return model


def share_weights(model: Any, kernels: str = "auto", ranks: Ranks | None = None) -> Weights:
    """Our weights over a transformers model's own experts, so that both fit on one card."""
    devices = list(dict.fromkeys(layer.layer_scalar.device for layer in model.model.decoder.layers))
    activations = activation_dtype(model.dtype, devices[0], kernels)
    source = WeightSource(model.state_dict(), shapes_of(model), model.dtype, devices[0])
    return assemble(model, source, devices, Recipe(activations, activations, ranks=ranks or Ranks()))


def empty_model(config: Any, dtype: torch.dtype) -> Any:
    with init_empty_weights(include_buffers=False):
        return DiffusionGemmaForBlockDiffusion._from_config(config, dtype=dtype)


def shapes_of(model: Any) -> dict[str, Shape]:
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


def denoising_config(checkpoint: Checkpoint) -> DenoisingConfig:
    model_info = checkpoint.model_info()
    return DenoisingConfig.of(
        checkpoint.json("generation_config.json", required=False), model_info.canvas_length, model_info.stop_tokens
    )


def weight_dtype(checkpoint: Checkpoint, options: EngineOptions) -> torch.dtype:
    name = checkpoint.dtype() if options.dtype == "auto" else options.dtype
    return getattr(torch, name)


def _adapters(checkpoint: Checkpoint, model: Any, options: EngineOptions) -> Adapters:
    return Adapters(checkpoint.adapters, shapes_of(model), options.max_adapters, options.max_adapter_rank)


def _filled(module: torch.nn.Module, source: WeightSource) -> torch.nn.Module:
    module.load_state_dict({name: source.tensor(name) for name in module.state_dict()}, assign=True)
    return module.to(source.device).eval()


def _config(checkpoint: Checkpoint) -> Any:
    described = checkpoint.config()
    described.pop("quantization_config", None)  # We read such tensors ourselves.
    try:
        return DiffusionGemmaConfig.from_dict(described | {"dtype": checkpoint.dtype(), "torch_dtype": None})
    except Exception as error:  # Its validators' errors have no narrower kind in common.
        cause = " ".join(str(error).split())[:_LONGEST_CAUSE]
        raise checkpoint.repository.error(f"has a config.json that transformers refuses: {cause}") from None
