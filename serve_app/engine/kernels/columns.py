"""The samplers take their settings as records of tensors, with a value for each row.

Each field of such a record is annotated with a `Column`. The layout of a pass, its packing and the grouping of its rows
all read those, so none of them lists the fields again.
"""

from dataclasses import dataclass
from functools import cache
from typing import get_args, get_type_hints


# `Annotated` reuses an earlier annotation that is equal, so Column(0) must not equal Column(0.0).
@dataclass(frozen=True, eq=False)
class Column:
    padding: int | float  # The value in a row of padding. Its type decides between int32 and float32.
    setting: str | None = None  # the field of a request's `SamplingParams` that fills it, if one does


@cache
def columns_of(record: type) -> dict[str, Column]:
    """By the names of its fields."""
    columns = {}
    for name, annotation in get_type_hints(record, include_extras=True).items():
        _, column = get_args(annotation)
        columns[name] = column
    return columns
