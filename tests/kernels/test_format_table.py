"""The table of weight formats, against the code that reads it."""

import pytest
import torch

from serve_app.checkpoints.formats import FORMATS, WeightFormat
from serve_app.engine.kernels.codecs import CODECS, Codec
from serve_app.engine.kernels.cpu.products import SlicedProducts
from serve_app.engine.kernels.matrix import Matrix
from serve_app.engine.kernels.self_check import require_agreement
from serve_app.engine.kernels.target import Target
from serve_app.engine.kernels.tiles import TileTable, product_entry
from serve_app.engine.loading.fusing import quantized_experts


def test_each_quantised_format_has_a_codec():
    assert set(CODECS) == set(FORMATS) - {"plain"}


@pytest.mark.parametrize("format", CODECS)
def test_a_quantised_matrix_keeps_its_format_when_it_is_sliced(format):
    assert CODECS[format].quantize(torch.randn(2, 8, 64))[0].format == format


@pytest.mark.parametrize("format", CODECS)
def test_the_bytes_per_weight_are_those_of_the_tensors(format):
    values = torch.randn(8, 1408)
    size = sum(each.nbytes for each in CODECS[format].quantize(values).tensors)
    assert size / values.numel() == pytest.approx(FORMATS[format].bytes_per_weight, abs=1e-3)


@pytest.mark.parametrize("kind", ["experts", "dense"])
@pytest.mark.parametrize("format", CODECS)
def test_each_quantised_format_has_tiles(format, kind):
    assert TileTable(Target.card(90, 132)).candidates(product_entry(kind, format, False, 256), torch.bfloat16)


def test_a_matrix_must_have_its_formats_tensors():
    with pytest.raises(AssertionError):
        Matrix("fp8", torch.ones(4, 4))


def test_a_row_and_a_codec_are_enough_to_multiply_a_new_format_on_a_cpu(monkeypatch):
    def quantize_int8(values):
        scales = values.abs().amax(dim=-1, keepdim=True) / 127
        return Matrix("int8", (values / scales).round().to(torch.int8), scales)

    row = WeightFormat(name="int8", label="int8", bits=8, number_type="int", has_row_scales=True, tiles="plain")
    monkeypatch.setitem(FORMATS, "int8", row)
    monkeypatch.setitem(CODECS, "int8", Codec(None, quantize_int8))
    values = torch.randn(2, 40, 64)
    inputs = torch.randn(5, 64)
    matrix = quantized_experts(values, "int8")[1]
    assert matrix.format == "int8"  # Its tensors alone could be FP8's.
    require_agreement(SlicedProducts().multiply(inputs, matrix), inputs @ values[1].T, 0.02)
