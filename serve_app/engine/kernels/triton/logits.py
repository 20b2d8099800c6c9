"""How the sampler's kernels read one row of the head's raw products, a tile of the vocabulary at a time."""

import triton
import triton.language as tl


@triton.jit
def shifted_logits(products: tl.tensor, peak: tl.tensor, softcap: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """Soft-capped and divided by the temperature, less the same of `peak`. With no `softcap`, only divided."""
    if softcap is None:
        logits = (products - peak) / temperature
    else:  # tanh(x) = 1 - 2 / (1 + e^2x)
        own = 1 / (1 + tl.exp(products.to(tl.float32) * (2 / softcap)))
        highest = 1 / (1 + tl.exp(peak * (2 / softcap)))
        logits = (highest - own) * (2 * softcap / temperature)
    return tl.where(logits > 0, 0.0, logits)  # Unlike a minimum, this keeps a NaN.


@triton.jit
def load_tile(products: tl.tensor, tile: tl.tensor, VOCABULARY: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    tokens = tile * TILE + tl.arange(0, TILE)
    return tl.load(products + tokens, tokens < VOCABULARY, other=float("-inf"))


@triton.jit
def rank_of(products: tl.tensor) -> tl.tensor:
    """Integers in the same order as the floats, and as dense, so that a search over them ends on one exactly."""
    WIDTH: tl.constexpr = products.dtype.primitive_bitwidth
    bits = products.to(tl.int16 if WIDTH == 16 else tl.int32, bitcast=True).to(tl.int32)
    return tl.where(bits < 0, bits ^ (2 ** (WIDTH - 1) - 1), bits)


@triton.jit
def ranked_probs(
    row: tl.tensor, tile: tl.tensor, VOCABULARY: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The ranks of a tile's tokens, and their probs for the draw. `row` holds what `shifted_logits` takes."""
    values = load_tile(row[0], tile, VOCABULARY, TILE)
    probs = tl.exp(shifted_logits(values, row[1], row[2], row[3]))
    return rank_of(values), tl.where(tile * TILE + tl.arange(0, TILE) < VOCABULARY, probs, 0.0)
