"""Text to token ids and token ids to bytes, with control tokens kept apart from both."""

import json
import os
import re
from collections.abc import Iterable
from enum import Enum
from itertools import groupby
from pathlib import Path

from tokenizers import Tokenizer

from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.errors import ContextOverflow, StartupError
from serve_app.utils.unicode import well_formed

_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
_SLICE = 2**15  # characters
_SEAM_TOKENS = 8  # more than cutting a text in two can add to its count
_WORTH_SLICING = 5  # characters for each token allowed. A shorter text is tokenised whole as quickly.


class Control(Enum):
    """A control token. The value is the key of its spelling in tokenizer_config.json."""

    BOS = "bos_token"
    TURN = "sot_token"
    END_TURN = "eot_token"
    THINK = "think_token"
    CHANNEL = "soc_token"
    END_CHANNEL = "eoc_token"
    TOOL = "std_token"
    END_TOOL = "etd_token"
    CALL = "stc_token"
    END_CALL = "etc_token"
    RESULT = "str_token"
    END_RESULT = "etr_token"
    QUOTE = "escape_token"
    IMAGE = "boi_token"
    IMAGE_PLACE = "image_token"
    END_IMAGE = "eoi_token"


Piece = str | Control


class Vocabulary:
    def __init__(self, tokenizer_file: Path, config_file: Path) -> None:
        # The library's own threads serve all callers in order, so a small prompt would wait there behind a huge one.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        self._tokenizer = Tokenizer.from_str(tokenizer_file.read_text(encoding="utf-8-sig"))
        self._tokenizer.encode_special_tokens = True  # Text that spells a control token stays text.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        config = json.loads(config_file.read_bytes())
        spellings = config.get("model_specific_special_tokens", {}) | config
        self._ids = {control: self._find(control, spellings) for control in Control}
        self._controls = {token: control for control, token in self._ids.items()}
        added = self._tokenizer.get_added_tokens_decoder()
        self.special_tokens = frozenset(token for token, entry in added.items() if entry.special) | set(self._controls)
        self._spellings = {self.piece(token): token for token in self.special_tokens}
        longest_first = sorted(self._spellings, key=len, reverse=True)
        self._spelt = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Vocabulary":
        files = checkpoint.file("tokenizer.json"), checkpoint.file("tokenizer_config.json")
        try:
            return cls(*files)
        except StartupError:
            raise
        except Exception as error:  # tokenizers raises no narrower kind
            raise StartupError(f"model: its tokenizer cannot be read: {error}") from None

    def _find(self, control: Control, spellings: dict) -> int:
        spelling = spellings.get(control.value)
        token = None
        if isinstance(spelling, str):
            token = self._tokenizer.token_to_id(spelling)
        if token is None:
            raise StartupError(f"the tokenizer has no {control.value}, so it is not DiffusionGemma's")
        return token

    def id(self, control: Control) -> int:
        return self._ids[control]

    def control(self, token: int) -> Control | None:
        return self._controls.get(token)

    def encode(self, pieces: Iterable[Piece | int]) -> list[int]:
        """Neighbouring strings are encoded as one, as they were when the model was trained."""
        runs: list[list[str]] = [[]]
        between: list[int] = []  # the token that stands after each run but the last
        for piece in pieces:
            if isinstance(piece, str):
                runs[-1].append(piece)
                continue
            between.append(self._ids[piece] if isinstance(piece, Control) else piece)
            runs.append([])
        # The batch call releases the GIL, so a huge prompt does not stall other streams.
        texts = [well_formed("".join(run)) for run in runs]
        first, *later = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        tokens = list(first.ids)
        for token, encoding in zip(between, later, strict=True):
            tokens.append(token)
            tokens += encoding.ids
        return tokens

    def refuse_beyond(self, most: int, pieces: Iterable[object]) -> None:
        """Stops tokenising a long text once it has surely passed `most` tokens. The error's count is an estimate."""
        runs = ["".join(map(str, run)) for kind, run in groupby(pieces, key=type) if kind is str]
        length = sum(map(len, runs))
        seen = 0
        count = 0
        if length <= max(_WORTH_SLICING * most, _SLICE):
            return
        for run in runs:
            for start in range(0, len(run), _SLICE):
                text = run[start : start + _SLICE]
                seen += len(text)
                count += len(self.encode([text]))
                if start:
                    count -= _SEAM_TOKENS
                if count > most:
                    raise ContextOverflow.of(count * length // seen, most)

    def encode_raw(self, text: str, with_bos: bool = False, most: int | None = None) -> list[int]:
        """For a prompt that its author has formatted: here the spelling of a control token is that token."""
        pieces = [self._spellings.get(piece, piece) for piece in self._spelt.split(text)]
        if most is not None:
            self.refuse_beyond(most, pieces)
        tokens = self.encode(pieces)
        bos = self._ids[Control.BOS]
        if with_bos and tokens[:1] != [bos]:
            return [bos, *tokens]
        return tokens

    def piece(self, token: int) -> str:
        return self._tokenizer.id_to_token(token) or ""

    def bytes_of(self, token: int) -> bytes:
        """What a token adds to the text: nothing for a special token, or an id that the tokenizer lacks."""
        if token in self.special_tokens:
            return b""
        piece = self.piece(token)
        if byte := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()

    def spell(self, tokens: list[int]) -> str:
        """The tokens as people write them, control tokens included."""
        return self._tokenizer.decode(tokens, skip_special_tokens=False)
