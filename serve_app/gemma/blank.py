"""Untrained checkpoints of the real architecture, for the demo, the benchmark and tests."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import DiffusionGemmaConfig, DiffusionGemmaGenerationConfig, GemmaTokenizer

_NAMED_TOKENS = {
    "std_token": "<|tool>",
    "etd_token": "<tool|>",
    "stc_token": "<|tool_call>",
    "etc_token": "<tool_call|>",
    "str_token": "<|tool_response>",
    "etr_token": "<tool_response|>",
    "escape_token": '<|"|>',
    "think_token": "<|think|>",
    "soc_token": "<|channel>",
    "eoc_token": "<channel|>",
    "sot_token": "<|turn>",
    "eot_token": "<turn|>",
    "boi_token": "<|image>",
    "image_token": "<|image|>",
    "eoi_token": "<image|>",
}
SPECIAL_TOKENS = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *_NAMED_TOKENS.values()]
_PRINTABLE_ASCII = [chr(code) for code in range(ord("!"), ord("~") + 1)]
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_PIECES = [*SPECIAL_TOKENS, "▁", "\n", *_PRINTABLE_ASCII, *_BYTES]
BASE_VOCABULARY_SIZE = len(_PIECES)
_SMALL_VISION_TOWER = {
    "model_type": "gemma4_vision",
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "position_embedding_size": 1024,
}


def save_tokenizer(folder: Path, words: Sequence[str] = (), size: int = 0) -> None:
    """A token for each ASCII character, byte and word, and then fillers up to `size`."""
    pieces = _PIECES + [f"▁w{index}" for index in range(size - len(_PIECES) - len(words))]
    tokenizer = GemmaTokenizer(vocab={piece: token for token, piece in enumerate(pieces)}, merges=[], **_NAMED_TOKENS)
    tokenizer.add_tokens(list(words))
    tokenizer.save_pretrained(folder)


def model_config(canvas_length: int, **text: Any) -> DiffusionGemmaConfig:
    return DiffusionGemmaConfig(
        text_config={"use_bidirectional_attention": "vision", **text},
        vision_config=dict(_SMALL_VISION_TOWER),
        canvas_length=canvas_length,
        boi_token_id=_PIECES.index("<|image>"),
        image_token_id=_PIECES.index("<|image|>"),
        eoi_token_id=_PIECES.index("<image|>"),
    )


def generation_config() -> DiffusionGemmaGenerationConfig:
    """The published sampler settings, with this tokenizer's stop tokens."""
    return DiffusionGemmaGenerationConfig(
        eos_token_id=[_PIECES.index(token) for token in ("<eos>", "<turn|>", "<|tool_response>")],
        pad_token_id=_PIECES.index("<pad>"),
        max_new_tokens=256,
        max_denoising_steps=48,
        sampler_config={"_cls_name": "EntropyBoundSamplerConfig", "entropy_bound": 0.1},
        t_min=0.4,
        t_max=0.8,
        stability_threshold=1,
        confidence_threshold=0.005,
    )
