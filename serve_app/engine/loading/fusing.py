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
from serve_app.engine.loading.source import Shape, WeightSource
from serve_app.errors import StartupError

_ELEMENTS_AT_ONCE = 2**24  # of experts that are stored as one tensor. Quantising takes about 25 bytes for each.

Piece = tuple[slice | tuple[int, slice], Matrix]  # where it goes, and what


def dense_matrix(
    source: WeightSource, modules: Sequence[str], plain_dtype: torch.dtype, quantization: str | None
) -> Matrix:
    """The modules' weights, one above the other."""
    shapes = [source.shape(f"{module}.weight") for module in modules]
    edges = list(accumulate((shape[0] for shape in shapes), initial=0))
    parts = (_as(plain_dtype, _narrowed(part, quantization)) for part in _in_one_format(source, modules, shapes))
    places = map(slice, edges, edges[1:])
    return _joined(zip(places, parts, strict=True), edges[-1:])


def expert_matrix(source: WeightSource, fused: str, modules: Sequence[str], quantization: str | None) -> Matrix:
    """`fused` is the name of all the experts' matrix, and `modules` are its parts where they are stored apart."""
    shape = source.shape(fused)
    if not source.has(fused):
        pieces = _single_experts(source, modules, shape)
    elif quantization or source.device.type == "cpu":
        pieces = _slices(source, fused, shape)
    else:
        return Matrix("plain", source.tensor(fused))
    return _joined(((place, _narrowed(part, quantization)) for place, part in pieces), shape[:2])


def quantized_experts(values: Tensor, quantization: str | None) -> Matrix:
    """For experts that are in memory already, as a benchmark's are."""
    source = WeightSource({"experts": values}, {"experts": values.shape}, values.dtype, values.device)
    return expert_matrix(source, "experts", (), quantization)


def _slices(source: WeightSource, name: str, shape: Shape) -> Iterator[Piece]:
    count = max(_ELEMENTS_AT_ONCE // (shape[1] * shape[2]), 1)
    for start in range(0, shape[0], count):
        experts = slice(start, start + count)
        yield experts, Matrix("plain", source.tensor(name, experts))


def _single_experts(source: WeightSource, modules: Sequence[str], shape: Shape) -> Iterator[Piece]:
    rows = shape[1] // len(modules)
    names = [f"{expert}.{module}" for expert in range(shape[0]) for module in modules]
    for index, part in enumerate(_in_one_format(source, names, [(rows, shape[2])] * len(names))):
        expert, half = divmod(index, len(modules))
        yield (expert, slice(half * rows, (half + 1) * rows)), part


def _in_one_format(source: WeightSource, modules: Sequence[str], shapes: Sequence[Shape]) -> Iterator[Matrix]:
    """As they are stored, or decoded if their formats differ."""
    alike = len(set(map(source.format, modules))) == 1
    for module, shape in zip(modules, shapes, strict=True):
        part = source.matrix(module, shape)
        if not alike:
            part = Matrix("plain", part.decoded(source.dtype))
        yield part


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
