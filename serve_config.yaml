# Run with: serve run serve_config.yaml
#
# Each setting is a key under `args`, and a variable EASEL_<KEY>, which wins.
# Shell variables do not reach a Ray cluster that is already running. There, put settings
# in `args` or `runtime_env.env_vars`, or use `easel serve`, which carries them over.
# Any change to `args` replaces every replica. `easel scale` changes their number and restarts none.
# A `deployments:` entry replaces whole fields that Easel works out: see docs/scaling.md first.

proxy_location: HeadOnly
http_options:
  host: 127.0.0.1
  port: 9999
logging_config:
  log_level: WARNING  # of Ray's own lines; Easel's appear at any level
  enable_access_log: false

applications:
  - name: easel
    route_prefix: /
    import_path: deployments.app:build
    runtime_env:
      env_vars:
        # Ray would log `args`, keys included, before it imports Easel. Easel turns logging on again.
        __RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR: logging.disable
    args:
      # A folder, a hub id or easel-demo. Unset: Google's checkpoint, with the lightest quantization that fits the
      # GPU. Where there is no GPU at all, the demo.
      model: null

      # A branch, tag or commit of the hub's model. It is resolved once, so that all replicas load the same commit.
      # Unset: main.
      revision: null

      # LoRA adapters: each name, with a PEFT folder or a hub id, which may end in @revision. A request chooses one
      # by its model.
      adapters: {}

      # Keeps room for this many adapters, those of adapters included, so that they can be loaded and unloaded while
      # the model runs. With 0 they cannot change.
      max_adapters: 0

      # The highest rank that fits the room of max_adapters. The memory that is kept grows with both.
      max_adapter_rank: 64

      # A folder of config and tokenizer files that take the place of the checkpoint's.
      config_dir: null

      # The name in replies and in /v1/models. Unset: gemma, or easel-demo for the demo.
      served_model_name: null

      # More names of the base model. A * stands for any text, as in claude-*. A server with adapters, or room for
      # them, refuses every name that it does not know.
      model_aliases: []

      # owned_by in /v1/models.
      model_owner: "easel"

      # created in /v1/models, in Unix time. Unset: when the server started.
      model_created: null

      # The most tokens of prompt and reply together. Unset: the checkpoint's.
      max_context_length: null

      # The limit of a request that names none. Unset: the checkpoint's max_new_tokens unless that is the shipped
      # 256, else 32,768.
      default_max_completion_tokens: null

      # How a request is decoded unless it chooses. Unset: diffusion, but causal for a request that has a prediction
      # or scores its prompt.
      decoding: null

      # Where causal decoding may take drafts from. They change its speed, and its reply only by rounding. [] turns
      # them off.
      draft_sources: ["prediction", "context", "canvas"]

      # A looser confidence_threshold for a canvas's 12th step and later ones, such as 0.05. Unset: none.
      late_confidence_threshold: null

      # How the temperature falls while a canvas is denoised: by the step, or with entropy as the canvas grows
      # surer, which the ORL fine-tune was trained for. A request may choose for itself.
      temperature_schedule: "linear"

      # by_load narrows each new canvas while many requests run. It writes more tokens a second, may cost accuracy,
      # and needs a max_batch_size of 16 or more to gain much.
      canvas_policy: "fixed"

      # What happens when the model stops before its answer meets a schema: finish closes the answer or makes the
      # model go on, and fail gives an error. A request may choose for itself.
      on_incomplete: "finish"

      # auto takes the CPU only for a checkpoint under 2 billion parameters, where no GPU can run it.
      device: "auto"

      # The precision of the weights that are not quantised. auto is the checkpoint's, but bfloat16 for a 4-bit
      # checkpoint in float16.
      dtype: "auto"

      # Quantises the experts while loading: fp8 suits a 40 GB card, and nvfp4 a 24 GB one. A checkpoint that is
      # quantised already needs no setting.
      quantization: null

      # fp8 also quantises attention and the dense MLP while loading, beside any format of experts. It saves 1.5 GiB
      # and some of each step's time, and costs some accuracy.
      dense_quantization: null

      # Whether to round the experts' inputs to 4 bits too, for the FP4 tensor cores of a Blackwell card. It needs
      # an NVFP4 checkpoint with calibrated input scales, and costs some accuracy.
      fp4_activations: false

      # Whether a GPU conditions each step only on the tokens that are at least e^-10 times as likely as the best.
      # It saves a product over the whole vocabulary, and is an approximation.
      sparse_conditioning: false

      # google shows images as Google's own code does: between blank lines, with their tokens seeing each other in
      # sliding layers only. transformers has no blank lines, and lets them see each other in every layer.
      image_convention: "google"

      # Spread each replica's layers over this many cards of one node. They add their memory, and not their speed.
      gpus_per_replica: 1

      # 1, 2, 4 or 8. Splits every layer between this many cards of one node, which add both their memory and their
      # speed. On a CPU it runs as many processes.
      tensor_parallel_size: 1

      # The most requests that a replica runs at once, such as 128. Each choice or prompt of a request counts as
      # one. A pass has room for eight full canvases, so more of those take turns.
      max_batch_size: 8

      # The most prompt tokens in one step, shared evenly between prompts; half as many while other requests are
      # streaming.
      prefill_chunk: 2048

      # GiB for a replica's keys and values, the prefix cache included. They are allocated at start-up. Unset: what
      # the GPU has free, or a quarter of the host's free memory.
      kv_cache_gb: null

      # The most GiB of the KV cache for the prefix cache; 0 turns it off. Unset: whatever running requests leave.
      prefix_cache_gb: null

      # auto takes Triton's kernels on a GPU, and warns and falls back if one fails its self-check. triton stops
      # start-up instead. torch does without them.
      kernels: "auto"

      # Whether to use torch.compile for norms and the sampler, where Triton's are not in use. Unset: on a GPU only.
      compile: null

      # Whether to record steps as CUDA graphs. With gpus_per_replica above 1 there are none.
      cuda_graphs: true

      # Whether the first start on a GPU takes up to a minute to find the kernels' fastest tiles, for later starts
      # to use too. With false every start takes the default tiles.
      tune: true

      # The fewest model replicas, until easel scale changes it. With 0 the first request starts one.
      min_replicas: 1

      # The most model replicas, until easel scale changes it. Unset: as many as the cluster's GPUs hold at start-
      # up, and at least min_replicas.
      max_replicas: null

      # The fewest ingress replicas.
      min_ingress_replicas: 1

      # The most ingress replicas. Each takes about 64 requests before another starts.
      max_ingress_replicas: 4

      # How long load must stay high before a replica is added.
      upscale_delay_s: 10

      # How long load must stay low before a replica is removed.
      downscale_delay_s: 600

      # How long streams may go on when their replica is being removed, or easel serve is stopping.
      drain_timeout_s: 600

      # The most requests that each ingress replica keeps waiting for a model replica. More get 429, or 529 in
      # Messages.
      max_queued_requests: 128

      # How long a request waits for a model replica, at first or after losing one.
      replica_wait_s: 900

      # How often a request may go on after its replica died.
      max_resumes: 2

      # A replica whose step takes longer is replaced.
      stall_timeout_s: 300

      # How long any one stage of an engine's start-up may take, such as loading a layer. A download has no limit.
      startup_timeout_s: 600

      # The longest silence in a stream.
      keep_alive_s: 10

      # With any, every route but health and the playground's page needs one.
      api_keys: []

      # A YAML file that maps each name to a key, a list of keys, or a mapping with keys, max_requests and admin.
      # Every node reads it, and a change takes effect within ten seconds. A name owns its stored responses,
      # whichever of its keys stored them.
      api_keys_file: null

      # Origins whose pages may call the server from a browser.
      cors_allow_origins: []

      # Hosts, as host or host:port, from which image URLs may be fetched.
      image_hosts: []

      # A SearXNG server with its JSON format on, for the hosted web_search tools.
      search_url: null

      # How long one search may take.
      search_timeout_s: 10

      # How many times one reply may stop to search.
      max_search_rounds: 4

      # Where responses are stored: a SQLite file on the head node, or a redis:// URL. Unset: easel/responses.db in
      # the user's data folder.
      store: null

      # How long a stored response is kept.
      store_ttl_s: 2592000

      # MiB of stored responses, beyond which the key that holds most loses its oldest.
      store_max_mb: 1024

      # Log every prompt and output as the model sees them. For debugging: they hold your users' data.
      log_raw_text: false
