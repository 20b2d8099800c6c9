"""The demo's vocabulary and sizes."""

from serve_app.demo import exercises, lessons
from serve_app.gemma import blank

CANVAS = 32
PAD = blank.SPECIAL_TOKENS.index("<pad>")
# Whole tokens for the prompt's boilerplate, which makes each lesson much cheaper to learn from.
_PIECES = [
    *("system\n", "user\n", "model\n", "thought\n", "declaration:", "call:", "response:", "get_weather"),
    *("{description:", ",parameters:{properties:{", "city:", "type:", "STRING", "OBJECT", "required:[", "{value:"),
    *lessons.PHRASES,
    *exercises.PHRASES,
]
WORDS = list(dict.fromkeys(_PIECES))
VOCABULARY_SIZE = blank.BASE_VOCABULARY_SIZE + len(WORDS)
SHAPE = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention"] * 2 + ["full_attention"],
    "sliding_window": 160,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 32,
    "global_head_dim": 32,
    "num_experts": 2,
    "top_k_experts": 1,
    "moe_intermediate_size": 32,
    "max_position_embeddings": 32768,
    # Fast rotations tell neighbouring letters apart, and the unrotated rest finds a token at any distance.
    "rope_parameters": {
        kind: {"rope_type": "proportional", "partial_rotary_factor": 0.75, "rope_theta": 60.0}
        for kind in ("sliding_attention", "full_attention")
    },
}
