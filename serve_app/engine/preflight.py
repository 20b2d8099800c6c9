"""Find out without a device whether an engine could start, before a working one is stopped to make room for it."""

from dataclasses import replace

from serve_app.checkpoints.adapter import Adapter
from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.checkpoints.footprint import GIB
from serve_app.engine.loading.adapters import AdapterWeights
from serve_app.engine.loading.loader import denoising_config, load_without_values
from serve_app.engine.model.kv_cache import PageLayout
from serve_app.engine.options import EngineOptions
from serve_app.engine.scheduling.kv_manager import pages_for
from serve_app.engine.scheduling.page_table import CacheGroup
from serve_app.errors import StartupError


def preflight(checkpoint: Checkpoint, options: EngineOptions) -> None:
    """It cannot find wrong values in the weights, a failing kernel, or memory that something else has taken."""
    layout = PageLayout.of(load_without_values(checkpoint, options))  # Several ranks need at least as much.
    width = denoising_config(checkpoint).canvas_length
    groups = [CacheGroup(size, shape.window) for shape, size in layout.page_sizes.items()]
    least_gb = pages_for(groups, width + 1, width) * layout.page_bytes / GIB
    if options.kv_cache_gb is not None and options.kv_cache_gb < least_gb:
        raise StartupError(f"kv_cache_gb is {options.kv_cache_gb:g}, and one block needs {least_gb:.2g}. Raise it")


def preflight_adapter(checkpoint: Checkpoint, adapter: Adapter, options: EngineOptions) -> str | None:
    """Raises as `Engine.load_adapter` would, and returns the same warning."""
    slots = load_without_values(replace(checkpoint, adapters=()), options).adapters
    weights = AdapterWeights.for_slots(adapter, slots)
    weights.updates_for(slots)
    return weights.warning
