"""How to run the engine. serve_app/settings/schema.py explains each option."""

from dataclasses import dataclass, fields, replace


@dataclass(frozen=True)
class EngineOptions:
    device: str = "cpu"
    dtype: str = "auto"
    quantization: str | None = None
    dense_quantization: str | None = None
    sparse_conditioning: bool = False
    max_adapters: int = 0
    max_adapter_rank: int = 64
    gpus_per_replica: int = 1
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
