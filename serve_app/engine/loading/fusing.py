"""Join stored matrices into the larger ones that the kernels take.

Each piece goes straight to its place in the result, so loading needs little memory beyond the weights themselves.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from serve_app.checkpoints.formats import FORMATS
from serve_app.engine.kernels.codecs import CODECS
from serve_app.engine.kernels.matrix import Matrix
from serve_app.engine.loading.shares import ALL, Cut
from serve_app.engine.loading.source import Shape, WeightSource
from serve_app.errors import StartupError

_ELEMENTS_AT_ONCE = 2**24  # of experts that are stored as one tensor. Quantising takes about 25 bytes for each.

Piece = tuple[slice | tuple[int, slice], Matrix]  # where it goes, and what


def dense_matrix(
    source: WeightSource, modules: Sequence[str], cut: Cut, plain_dtype: torch.dtype, quantization: str | None
) -> Matrix:
    """The modules' weights, one above the other. Columns are cut last, since a row's scale depends on all of it."""
    is_mixed = _differ_in_format(source, modules)
    shapes = [source.shape(f"{module}.weight") for module in modules]
    heights = (len(range(shape[0])[rows]) for shape, rows in zip(shapes, cut.rows, strict=True))
    edges = list(accumulate(heights, initial=0))
    stored = (
        _stored(source.only(rows), module, shape, is_mixed)
        for module, shape, rows in zip(modules, shapes, cut.rows, strict=True)
    )
    parts = (_as(plain_dtype, _narrowed(part, quantization).columns(cut.columns)) for part in stored)
    places = map(slice, edges, edges[1:])
    return _joined(zip(places, parts, strict=True), edges[-1:])


def expert_matrix(
    source: WeightSource, fused: str, modules: Sequence[str], own: slice, quantization: str | None
) -> Matrix:
    """`fused` is the name of all the experts' matrix, and `modules` are its parts where they are stored apart."""
    shape = source.shape(fused)
    experts = range(shape[0])[own]
    if not source.has(fused):
        pieces = _single_experts(source, modules, shape, experts)
    elif quantization or source.device.type == "cpu":
        pieces = _slices(source, fused, shape, experts)
    else:
        return Matrix("plain", source.only(own).tensor(fused))
    return _joined(((place, _narrowed(part, quantization)) for place, part in pieces), (len(experts), shape[1]))


def quantized_experts(values: Tensor, quantization: str | None) -> Matrix:
    """For experts that are in memory already, as a benchmark's are."""
    source = WeightSource({"experts": values}, {"experts": values.shape}, values.dtype, values.device)
    return expert_matrix(source, "experts", (), ALL, quantization)


def _slices(source: WeightSource, name: str, shape: Shape, experts: range) -> Iterator[Piece]:
    count = max(_ELEMENTS_AT_ONCE // (shape[1] * shape[2]), 1)
    for start in range(0, len(experts), count):
        place = slice(start, start + count)
        stored = experts[place]
        yield place, Matrix("plain", source.only(slice(stored.start, stored.stop)).tensor(name))


def _single_experts(source: WeightSource, modules: Sequence[str], shape: Shape, experts: range) -> Iterator[Piece]:
    rows = shape[1] // len(modules)
    # Judged by all the experts, so that every rank has the same format.
    is_mixed = _differ_in_format(source, [f"{expert}.{module}" for expert in range(shape[0]) for module in modules])
    for place, expert in enumerate(experts):
        for half, module in enumerate(modules):
            part = _stored(source, f"{expert}.{module}", (rows, shape[2]), is_mixed)
            yield (place, slice(half * rows, (half + 1) * rows)), part


def _differ_in_format(source: WeightSource, modules: Sequence[str]) -> bool:
    return len(set(map(source.format, modules))) > 1


def _stored(source: WeightSource, module: str, shape: Shape, is_mixed: bool) -> Matrix:
    """As it is stored, or decoded if it is to be joined with other formats."""
    matrix = source.matrix(module, shape)
    if is_mixed:
        return Matrix("plain", matrix.decoded(source.dtype))
    return matrix


def _as(plain_dtype: torch.dtype, matrix: Matrix) -> Matrix:
    if matrix.format != "plain":
        return matrix
    return Matrix("plain", matrix.values.to(plain_dtype))


def _narrowed(matrix: Matrix, quantization: str | None) -> Matrix:
    """What is stored as narrow already stays as it is."""
    if quantization is None or FORMATS[matrix.format].bits <= FORMATS[quantization].bits:
        return matrix
    width = matrix.shape[-1]
    if FORMATS[quantization].is_packed and width % 2:
        raise StartupError(f"quantization: {quantization} packs pairs, so it needs even widths, not {width}. Use fp8")
    quantize = CODECS[quantization].quantize
    if matrix.format == "plain":
        return quantize(matrix.values)
    return quantize(matrix.decoded(torch.float32))


def _joined(pieces: Iterable[Piece], outer: Shape) -> Matrix:
    whole = None
    for place, part in pieces:
        whole = whole or _empty_like(part, outer)
        for target, tensor in zip(whole.tensors, part.tensors, strict=True):
            if target.shape[-1] != tensor.shape[-1]:
                raise StartupError("model: matrices that Easel fuses have unequal groups. Name another checkpoint")
            target[place] = tensor
    assert whole
    return whole


def _empty_like(part: Matrix, outer: Shape) -> Matrix:
    whole = part.map(lambda each: each.new_empty(*outer, each.shape[-1]))
    if part.values.device.type != "cpu":
        return whole
    # A CPU unpacks a matrix, and multiplies a few rows by it, faster if it is stored by columns.
    return whole.map(lambda each: each.view(each.mT.shape).mT)
