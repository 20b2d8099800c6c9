"""A request's settings reach its own rows of a pass, and no others."""

import numpy as np
import pytest

from serve_app.engine.layout import CANVAS_COLUMNS, DRAW_COLUMNS, BatchSize
from serve_app.engine.model.step import CanvasInput, TokenInput
from serve_app.engine.packing import Packer, Span
from serve_app.jobs import SamplingParams

TOKENS = np.zeros(2, np.int32)


def packed_fields(tiny, spans, size):
    packed = Packer(tiny.weights, "google").pack(spans, size)
    return packed.layout.arrays(packed.words)


def canvas_span(sampling):
    return Span(0, TOKENS, (), CanvasInput(TOKENS, np.zeros(2), None, 1.0, 0.1, sampling))


def draw_span(sampling):
    return Span(0, TOKENS, (), draw=TokenInput([0], np.zeros(2), sampling), draw_count=2)


@pytest.mark.parametrize(
    ("name", "span_of"),
    [
        *((name, canvas_span) for name, column in CANVAS_COLUMNS.items() if column.setting),
        *((name, draw_span) for name, column in DRAW_COLUMNS.items() if column.setting),
    ],
)
def test_each_setting_fills_its_requests_rows(tiny, name, span_of):
    column = (CANVAS_COLUMNS | DRAW_COLUMNS)[name]
    default = getattr(SamplingParams(), column.setting)
    spans = [span_of(SamplingParams()), span_of(SamplingParams(**{column.setting: 3}))]
    assert packed_fields(tiny, spans, BatchSize(5, 5, 2))[name].tolist() == [default, default, 3, 3, column.padding]


@pytest.mark.parametrize(("name", "dtype"), [("uniforms", np.float32), ("draw.rows", np.int32)])
def test_a_padding_of_zero_gives_its_field_its_own_type(tiny, name, dtype):
    assert packed_fields(tiny, [], BatchSize(1, 1, 1))[name].dtype == dtype


def test_an_integer_is_capped_to_32_bits(tiny):
    fields = packed_fields(tiny, [canvas_span(SamplingParams(top_k=2**40))], BatchSize(2, 0, 1))
    assert fields["top_k"].tolist() == [2**31 - 1] * 2
