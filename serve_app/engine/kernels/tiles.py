"""Which tiles a product's kernel takes: the table's default for the card, or a candidate that tuning has preferred."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from serve_app.checkpoints.formats import FORMATS
from serve_app.engine.kernels.target import Target

TABLE_FILE = Path(__file__).with_name("tiles.toml")
# The rows at which each size of pass is timed, and the most that it serves.
SIZES = {1: 64, 256: 256, 512: 1024, 2048: None}
WIDE_HEAD = 512
_WIDE_KEY_MULTIPLE = 128  # so that each tile of a key is either rotated or the value's
_FAMILIES = {80: "sm_80", 87: "sm_80", 90: "sm_90", 100: "sm_100", 103: "sm_100", 120: "sm_120", 121: "sm_120"}
_LABEL = re.compile(r"(\d+)x(\d+)(?:x(\d+))? w(\d+) s(\d+)(?: r(\d+))?")


@dataclass(frozen=True)
class Tiles:
    """tiles.toml explains each number."""

    rows: int
    columns: int
    depth: int  # 0 for attention in one loop
    warps: int
    stages: int
    resident: int

    @classmethod
    @cache
    def parse(cls, label: str) -> "Tiles":
        match = _LABEL.fullmatch(label)
        assert match, label
        rows, columns, depth, warps, stages, resident = match.groups()
        return cls(int(rows), int(columns), int(depth or 0), int(warps), int(stages), int(resident or 1))


class Entry(NamedTuple):
    operation: str
    rows: int  # one of SIZES

    def __str__(self) -> str:
        return f"{self.operation}/{self.rows}"


def attention_entry(head_dim: int, key_dim: int, rows: int) -> Entry:
    if 2 * head_dim <= WIDE_HEAD:
        return Entry("attention", _size_of(rows))
    suits_two_products = head_dim == WIDE_HEAD and key_dim % _WIDE_KEY_MULTIPLE == 0
    if not suits_two_products:
        return Entry("wide_attention", 1)
    return Entry("wide_attention", _size_of(rows))


def product_entry(kind: str, format: str, native_fp8: bool, rows: int) -> Entry:
    """`kind` is `experts` or `dense`."""
    if native_fp8 and format == "fp8":
        return Entry(f"fp8_{kind}", _size_of(rows))
    return Entry(f"{FORMATS[format].tiles}_{kind}", _size_of(rows))


def fp4_entry(rows: int) -> Entry:
    return Entry("fp4_experts", _size_of(rows))


class TileTable:
    def __init__(self, target: Target, tuned: Mapping[Entry, str] = {}) -> None:
        self.target = target
        self.tuned = dict(tuned)

    def candidates(self, entry: Entry, dtype: torch.dtype) -> list[str]:
        """The default is the first."""
        family = _table()[self._family(dtype)]
        while entry.operation not in family:
            family = _table()[family["like"]]
        by_size = family[entry.operation]
        nearest = max(int(size) for size in by_size if int(size) <= entry.rows)
        return by_size[str(nearest)]

    def chosen(self, entry: Entry, dtype: torch.dtype) -> Tiles:
        return Tiles.parse(self.tuned.get(entry) or self.candidates(entry, dtype)[0])

    def _family(self, dtype: torch.dtype) -> str:
        capability = self.target.capability
        if not capability:
            return "interpreter"
        if dtype == torch.float32:
            return "float32"
        return _FAMILIES.get(capability, "sm_89")


def _size_of(rows: int) -> int:
    return next(size for size, most in SIZES.items() if most is None or rows <= most)


@cache
def _table() -> dict[str, Any]:
    return tomllib.loads(TABLE_FILE.read_text())
