"""Every setting, typed, in one place. docs/settings.md and `easel config` are generated from here."""

import json
from enum import Enum, auto
from pathlib import PurePath
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, model_validator

from serve_app.conversation import OnIncomplete
from serve_app.jobs import DRAFT_SOURCES, Decoding, DraftSource, TemperatureSchedule


class Concern(Enum):
    """Marks a setting that some part of Easel must treat specially."""

    SERVER = auto()  # `LLM` refuses it.
    VERSION = (
        auto()
    )  # It belongs to a deployed model, so during a roll-out an ingress takes it from that model's deploy.
    ANSWERS = auto()  # It changes answers, and not only their speed, so `easel batch` runs a row again if it changes.


SERVER, VERSION, ANSWERS = Concern
TENSOR_PARALLEL_SIZES = (1, 2, 4, 8)


def _listed(value: Any) -> Any:
    """A variable holds a list as JSON or with commas."""
    if not isinstance(value, str):
        return value if isinstance(value, list | tuple) else [value]
    if value.startswith("["):
        return json.loads(value)
    return [item for item in value.split(",") if item.strip()]


def _mapped(value: Any) -> Any:
    """A variable holds a mapping as JSON, or as name=value with commas between."""
    if not isinstance(value, str):
        return value
    if value.startswith("{"):
        return json.loads(value)
    pairs = [item.partition("=") for item in _listed(value)]
    if not all(equals for _, equals, _ in pairs) or len({name.strip() for name, _, _ in pairs}) < len(pairs):
        raise ValueError("write each as name=folder, with its own name, and put commas between them")
    return {name: location for name, _, location in pairs}


def _lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _path_as_text(value: Any) -> Any:
    return str(value) if isinstance(value, PurePath) else value


Word = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1), BeforeValidator(_path_as_text)]
Words = Annotated[list[Word], BeforeValidator(_listed)]
DraftName = Annotated[DraftSource, BeforeValidator(_lower_case)]
NamedWords = Annotated[dict[Word, Word], BeforeValidator(_mapped)]


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        protected_namespaces=(),
    )

    model: Annotated[Word | None, VERSION] = None
    """A folder, a hub id or `easel-demo`. Unset: Google's checkpoint, with the lightest `quantization` that fits the
    GPU. Where there is no GPU at all, the demo."""
    revision: Annotated[Word | None, VERSION] = None
    """A branch, tag or commit of the hub's `model`. It is resolved once, so that all replicas load the same commit.
    Unset: `main`."""
    adapters: Annotated[NamedWords, VERSION] = {}
    """LoRA adapters: each name, with a PEFT folder or a hub id, which may end in `@revision`. A request chooses one
    by its `model`."""
    max_adapters: Annotated[int, VERSION] = Field(0, ge=0, le=256)
    """Keeps room for this many adapters, those of `adapters` included, so that they can be loaded and unloaded while
    the model runs. With 0 they cannot change."""
    max_adapter_rank: Annotated[int, VERSION] = Field(64, ge=1, le=1024)
    """The highest rank that fits the room of `max_adapters`. The memory that is kept grows with both."""
    config_dir: Annotated[Word | None, VERSION] = None
    """A folder of config and tokenizer files that take the place of the checkpoint's."""
    served_model_name: Annotated[Word | None, VERSION] = None
    """The name in replies and in `/v1/models`. Unset: `gemma`, or `easel-demo` for the demo."""
    model_aliases: Annotated[Words, VERSION] = []
    """More names of the base model. A `*` stands for any text, as in `claude-*`. A server with adapters, or room for
    them, refuses every name that it does not know."""
    model_owner: Word = "easel"
    """`owned_by` in `/v1/models`."""
    model_created: int | None = Field(None, ge=0, le=2**37)
    """`created` in `/v1/models`, in Unix time. Unset: when the server started."""
    max_context_length: Annotated[int | None, VERSION, ANSWERS] = Field(None, ge=2)
    """The most tokens of prompt and reply together. Unset: the checkpoint's."""
    default_max_completion_tokens: Annotated[int | None, ANSWERS] = Field(None, ge=1)
    """The limit of a request that names none. Unset: the checkpoint's `max_new_tokens` unless that is the shipped
    256, else 32,768."""
    decoding: Annotated[Decoding | None, BeforeValidator(_lower_case), ANSWERS] = None
    """How a request is decoded unless it chooses. Unset: `diffusion`, but `causal` for a request that has a
    `prediction` or scores its prompt."""
    draft_sources: Annotated[list[DraftName], BeforeValidator(_listed)] = list(DRAFT_SOURCES)
    """Where causal decoding may take drafts from. They change its speed, and its reply only by rounding. `[]` turns
    them off."""
    late_confidence_threshold: Annotated[float | None, ANSWERS] = Field(None, ge=0, le=100)
    """A looser `confidence_threshold` for a canvas's 12th step and later ones, such as 0.05. Unset: none."""
    temperature_schedule: Annotated[TemperatureSchedule, BeforeValidator(_lower_case), VERSION, ANSWERS] = "linear"
    """How the temperature falls while a canvas is denoised: by the step, or with `entropy` as the canvas grows surer,
    which the ORL fine-tune was trained for. A request may choose for itself."""
    canvas_policy: Annotated[Literal["fixed", "by_load"], BeforeValidator(_lower_case), VERSION, ANSWERS] = "fixed"
    """`by_load` narrows each new canvas while many requests run. It writes more tokens a second, may cost accuracy,
    and needs a `max_batch_size` of 16 or more to gain much."""
    on_incomplete: Annotated[OnIncomplete, BeforeValidator(_lower_case), ANSWERS] = "finish"
    """What happens when the model stops before its answer meets a schema: `finish` closes the answer or makes the model
    go on, and `fail` gives an error. A request may choose for itself."""

    device: Literal["auto", "cuda", "cpu"] = "auto"
    """`auto` takes the CPU only for a checkpoint under 2 billion parameters, where no GPU can run it."""
    dtype: Annotated[Literal["auto", "bfloat16", "float16", "float32"], VERSION, ANSWERS] = "auto"
    """The precision of the weights that are not quantised. `auto` is the checkpoint's, but bfloat16 for a 4-bit
    checkpoint in float16."""
    quantization: Annotated[Literal["fp8", "nvfp4"] | None, BeforeValidator(_lower_case), VERSION, ANSWERS] = None
    """Quantises the experts while loading: `fp8` suits a 40 GB card, and `nvfp4` a 24 GB one. A checkpoint that
    is quantised already needs no setting."""
    dense_quantization: Annotated[Literal["fp8"] | None, BeforeValidator(_lower_case), VERSION, ANSWERS] = None
    """`fp8` also quantises attention and the dense MLP while loading, beside any format of experts. It saves 1.5 GiB
    and some of each step's time, and costs some accuracy."""
    fp4_activations: Annotated[bool, VERSION, ANSWERS] = False
    """Whether to round the experts' inputs to 4 bits too, for the FP4 tensor cores of a Blackwell card. It needs an
    NVFP4 checkpoint with calibrated input scales, and costs some accuracy."""
    sparse_conditioning: Annotated[bool, VERSION, ANSWERS] = False
    """Whether a GPU conditions each step only on the tokens that are at least e^-10 times as likely as the best. It
    saves a product over the whole vocabulary, and is an approximation."""
    image_convention: Annotated[Literal["google", "transformers"], VERSION, ANSWERS] = "google"
    """`google` shows images as Google's own code does: between blank lines, with their tokens seeing each other in
    sliding layers only. `transformers` has no blank lines, and lets them see each other in every layer."""
    gpus_per_replica: int = Field(1, ge=1)
    """Spread each replica's layers over this many cards of one node. They add their memory, and not their speed."""
    tensor_parallel_size: int = 1
    """1, 2, 4 or 8. Splits every layer between this many cards of one node, which add both their memory and their
    speed. On a CPU it runs as many processes."""
    max_batch_size: int = Field(8, ge=1)
    """The most requests that a replica runs at once, such as 128. Each choice or prompt of a request counts as one.
    A pass has room for eight full canvases, so more of those take turns."""
    prefill_chunk: int = Field(2048, ge=16)
    """The most prompt tokens in one step, shared evenly between prompts; half as many while other
    requests are streaming."""
    kv_cache_gb: float | None = Field(None, gt=0)
    """GiB for a replica's keys and values, the prefix cache included. They are allocated at start-up. Unset:
    what the GPU has free, or a quarter of the host's free memory."""
    prefix_cache_gb: float | None = Field(None, ge=0)
    """The most GiB of the KV cache for the prefix cache; 0 turns it off. Unset: whatever running requests leave."""
    kernels: Literal["auto", "triton", "torch"] = "auto"
    """`auto` takes Triton's kernels on a GPU, and warns and falls back if one fails its self-check. `triton` stops
    start-up instead. `torch` does without them."""
    compile: bool | None = None
    """Whether to use `torch.compile` for norms and the sampler, where Triton's are not in use. Unset: on a GPU only."""
    cuda_graphs: bool = True
    """Whether to record steps as CUDA graphs. With `gpus_per_replica` above 1 there are none."""
    tune: bool = True
    """Whether the first start on a GPU takes up to a minute to find the kernels' fastest tiles, for later starts to
    use too. With `false` every start takes the default tiles."""

    min_replicas: Annotated[int, SERVER] = Field(1, ge=0, le=1000)
    """The fewest model replicas, until `easel scale` changes it. With 0 the first request starts one."""
    max_replicas: Annotated[int | None, SERVER] = Field(None, ge=1, le=1000)
    """The most model replicas, until `easel scale` changes it. Unset: as many as the cluster's GPUs hold at start-up,
    and at least `min_replicas`."""
    min_ingress_replicas: Annotated[int, SERVER] = Field(1, ge=1)
    """The fewest ingress replicas."""
    max_ingress_replicas: Annotated[int, SERVER] = Field(4, ge=1)
    """The most ingress replicas. Each takes about 64 requests before another starts."""
    upscale_delay_s: Annotated[float, SERVER] = Field(10, ge=0)
    """How long load must stay high before a replica is added."""
    downscale_delay_s: Annotated[float, SERVER] = Field(600, ge=0)
    """How long load must stay low before a replica is removed."""
    drain_timeout_s: Annotated[float, SERVER] = Field(600, gt=0)
    """How long streams may go on when their replica is being removed, or `easel serve` is stopping."""
    max_queued_requests: Annotated[int, SERVER] = Field(128, ge=1)
    """The most requests that each ingress replica keeps waiting for a model replica. More get 429, or 529 in
    Messages."""
    replica_wait_s: Annotated[float, SERVER] = Field(900, gt=0)
    """How long a request waits for a model replica, at first or after losing one."""
    max_resumes: Annotated[int, SERVER] = Field(2, ge=0)
    """How often a request may go on after its replica died."""
    stall_timeout_s: float = Field(300, gt=0)
    """A replica whose step takes longer is replaced."""
    startup_timeout_s: float = Field(600, gt=0)
    """How long any one stage of an engine's start-up may take, such as loading a layer. A download has no limit."""
    keep_alive_s: float = Field(10, gt=0)
    """The longest silence in a stream."""

    api_keys: Annotated[Words, SERVER] = Field([], repr=False)
    """With any, every route but health and the playground's page needs one."""
    api_keys_file: Annotated[Word | None, SERVER] = Field(None, repr=False)
    """A YAML file that maps each name to a key, a list of keys, or a mapping with `keys`, `max_requests` and `admin`.
    Every node reads it, and a change takes effect within ten seconds. A name owns its stored responses, whichever of
    its keys stored them."""
    cors_allow_origins: Annotated[Words, SERVER] = []
    """Origins whose pages may call the server from a browser."""
    image_hosts: Words = []
    """Hosts, as `host` or `host:port`, from which image URLs may be fetched."""
    search_url: Word | None = Field(None, pattern="^https?://", repr=False)
    """A SearXNG server with its JSON format on, for the hosted `web_search` tools."""
    search_timeout_s: float = Field(10, gt=0)
    """How long one search may take."""
    max_search_rounds: int = Field(4, ge=1)
    """How many times one reply may stop to search."""
    store: Annotated[Word | None, SERVER] = Field(None, repr=False)
    """Where responses are stored: a SQLite file on the head node, or a `redis://` URL. Unset: `easel/responses.db` in
    the user's data folder."""
    store_ttl_s: Annotated[float, SERVER] = Field(30 * 24 * 3600, gt=0)
    """How long a stored response is kept."""
    store_max_mb: Annotated[float, SERVER] = Field(1024, gt=0)
    """MiB of stored responses, beyond which the key that holds most loses its oldest."""
    log_raw_text: bool = False
    """Log every prompt and output as the model sees them. For debugging: they hold your users' data."""

    @model_validator(mode="after")
    def _check_together(self) -> "Settings":
        if self.max_replicas is not None and self.min_replicas > self.max_replicas:
            raise ValueError("min_replicas is above max_replicas")
        if self.tensor_parallel_size not in TENSOR_PARALLEL_SIZES:
            raise ValueError(f"tensor_parallel_size must be 1, 2, 4 or 8, not {self.tensor_parallel_size}")
        if self.tensor_parallel_size > 1 and self.gpus_per_replica > 1:
            raise ValueError("tensor_parallel_size and gpus_per_replica are two ways to use more cards. Set only one")
        if self.store and "://" in self.store and not self.stores_in_redis:
            raise ValueError("store must be a file's path, or a redis:// or rediss:// URL")
        if 0 < self.max_adapters < len(self.adapters):
            raise ValueError(f"adapters lists {len(self.adapters)}, and max_adapters is {self.max_adapters}")
        taken = {name.casefold() for name in (self.served_model_name or "gemma", *self.model_aliases)}
        for name in self.adapters:
            if name.casefold() in taken:
                raise ValueError(f"adapters: {name} is also the name of the model or of another adapter")
            taken.add(name.casefold())
        return self

    @classmethod
    def names_with(cls, concern: Concern) -> set[str]:
        return {name for name, field in cls.model_fields.items() if concern in field.metadata}

    @property
    def cards_per_replica(self) -> int:
        return self.gpus_per_replica * self.tensor_parallel_size

    @property
    def has_keys(self) -> bool:
        return bool(self.api_keys or self.api_keys_file)

    @property
    def stores_in_redis(self) -> bool:
        return (self.store or "").startswith(("redis://", "rediss://"))
