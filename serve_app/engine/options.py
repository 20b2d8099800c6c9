"""How to run the engine. serve_app/settings/schema.py explains each option."""

from dataclasses import dataclass, fields, replace

# However many requests run, a pass holds no more than this. So neither the graphs nor their memory grow with the batch.
PASS_CANVASES = 8  # the rows of so many full canvases, and as many causal rows beside the prompts'
PASS_SPANS = 128


def canvases_in_a_pass(max_batch_size: int) -> int:
    return min(max_batch_size, PASS_CANVASES)


def spans_in_a_pass(max_batch_size: int) -> int:
    """Each request brings a canvas, the block that it has just finished, or both."""
    return min(2 * max_batch_size, PASS_SPANS)


@dataclass(frozen=True)
class EngineOptions:
    device: str = "cpu"
    dtype: str = "auto"
    quantization: str | None = None
    dense_quantization: str | None = None
    fp4_activations: bool = False
    sparse_conditioning: bool = False
    temperature_schedule: str = "linear"
    canvas_policy: str = "fixed"
    max_adapters: int = 0
    max_adapter_rank: int = 64
    gpus_per_replica: int = 1
    tensor_parallel_size: int = 1
    max_batch_size: int = 8
    prefill_chunk: int = 2048
    kv_cache_gb: float | None = None
    prefix_cache_gb: float | None = None
    kernels: str = "auto"
    compile: bool | None = None
    cuda_graphs: bool = True
    tune: bool = True
    image_convention: str = "google"
    startup_timeout_s: float = 600

    @classmethod
    def of(cls, settings: object, device: str) -> "EngineOptions":
        """From the settings of the same names."""
        return replace(cls(**{field.name: getattr(settings, field.name) for field in fields(cls)}), device=device)
