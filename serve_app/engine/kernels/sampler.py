"""From a canvas's hidden states to all that a step needs of the vocabulary, as pure tensor functions.

Here `probs` are not normalised: they are scaled so that a row's best is 1.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Self

import torch
from torch import Tensor

from serve_app.engine.kernels.columns import Column, columns_of

SPARSE_CUTOFF = -10.0  # Sparse conditioning drops the tokens whose logit is further than this below the best.
_FIRST_CANDIDATES = 1024  # for top_p. Only a row that they do not settle is sorted whole.
LOWEST_TEMPERATURE = 1e-6
_LARGEST_GROUP = 256  # tokens, in a search that goes first among groups and then within one
_LOWEST_LOGIT = -60.0  # Lower logits add nothing to a sum, and their denormal exponentials are slow on a CPU.
# Every tile reads the whole embedding again. A GPU needs many rows to make up for that, and a CPU's cache holds few.
_CPU_TILE_ROWS = 64
_GPU_TILE_ROWS = 256


@dataclass(frozen=True, kw_only=True)
class DrawSettings:
    """What shapes a draw, in both samplers. Each is [rows]."""

    temperatures: Annotated[Tensor, Column(0.0, "temperature")]  # 0 takes the best token, so padding is cheap.
    # The rest are limits. Each is an argument of `truncate`, and is off at its value for padding.
    top_k: Annotated[Tensor, Column(0, "top_k")]
    top_p: Annotated[Tensor, Column(1.0, "top_p")]
    min_p: Annotated[Tensor, Column(0.0, "min_p")]

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return type(self)(**{name: values[rows] for name, values in vars(self).items()})

    def is_limited(self) -> Tensor:
        """[rows]: whether any limit is on."""
        return torch.stack([getattr(self, name) != off for name, off in NO_LIMITS.items()]).any(dim=0)

    def groups(self) -> Iterator[tuple[list[int], float, dict[str, Any]]]:
        """The rows that have the same settings, with their temperature and their limits. It waits for the device."""
        columns = [getattr(self, name).tolist() for name in NO_LIMITS]
        rows_by_settings = defaultdict(list)
        for row, settings in enumerate(zip(self.temperatures.tolist(), *columns, strict=True)):
            rows_by_settings[settings].append(row)
        for (temperature, *limits), rows in rows_by_settings.items():
            yield rows, temperature, dict(zip(NO_LIMITS, limits, strict=True))


NO_LIMITS = {name: column.padding for name, column in columns_of(DrawSettings).items() if name != "temperatures"}


@dataclass(frozen=True, kw_only=True)
class SamplingMetadata(DrawSettings):
    """For the rows of canvases. A request's settings shape only the draw: the rest stays on the schedule."""

    scheduled_temperatures: Annotated[Tensor, Column(1.0)]
    uniforms: Annotated[Tensor, Column(0.0)]


class Sampler:
    name = "torch"
    capturable = False

    def sample(
        self, hidden: Tensor, embedding: Tensor, softcap: float, sampling: SamplingMetadata
    ) -> tuple[Tensor, Tensor]:
        """Returns a summary, and each row's expected embedding [rows, hidden].

        The summary is [4, rows] in float32: the best token, its probability, the drawn token and the entropy.
        """
        summary = hidden.new_empty(4, len(hidden), dtype=torch.float32)
        expected = torch.empty_like(hidden)
        for rows in self.tiles(hidden):
            products = hidden[rows] @ embedding.T
            self._condition_tile(products, embedding, softcap, sampling[rows], summary[:, rows], expected[rows])
        return summary, expected

    def tiles(self, hidden: Tensor) -> list[slice]:
        """The rows whose logits are held at once."""
        size = self._tile_rows(hidden.device)
        return [slice(start, start + size) for start in range(0, len(hidden), size)]

    def summarize(self, products: Tensor, softcap: float, sampling: SamplingMetadata, summary: Tensor) -> Tensor:
        """The first half of `sample`, from the head's products. Fills `summary`, and returns each row's highest."""
        peaks = products.amax(dim=1).float()
        self._sample_tile(products.clone(), softcap, sampling, summary)
        return peaks

    def expect(
        self,
        products: Tensor,
        embedding: Tensor,
        softcap: float,
        temperatures: Tensor,
        peaks: Tensor,
        summary: Tensor,
        expected: Tensor,
    ) -> None:
        """The second half, over any part of the vocabulary. Fills `expected`, and may overwrite `products`."""
        capped = products.float().div_(softcap).tanh_().sub_((peaks / softcap).tanh()[:, None])
        probs = capped.mul_(softcap / temperatures[:, None]).clamp_(_LOWEST_LOGIT, 0).exp_()
        torch.mm(probs.mul_(summary[1, :, None]).to(embedding.dtype), embedding, out=expected)

    def _condition_tile(
        self,
        products: Tensor,
        embedding: Tensor,
        softcap: float,
        sampling: SamplingMetadata,
        summary: Tensor,
        expected: Tensor,
    ) -> None:
        """Fills `summary` and `expected`."""
        torch.mm(self._sample_tile(products, softcap, sampling, summary), embedding, out=expected)

    def _tile_rows(self, device: torch.device) -> int:
        return _CPU_TILE_ROWS if device.type == "cpu" else _GPU_TILE_ROWS

    def _sample_tile(self, products: Tensor, softcap: float, sampling: SamplingMetadata, summary: Tensor) -> Tensor:
        """Fills `summary`, and returns normalised probabilities in the products' precision."""
        probs, total, entropy, best = self._weigh(products, softcap, sampling.scheduled_temperatures)
        drawn = draw(shape_rows(probs, sampling), sampling.uniforms)
        drawn = torch.where(sampling.temperatures > 0, drawn, best)
        summary.copy_(torch.stack([best.float(), total.reciprocal(), drawn.float(), entropy]))
        return probs.div_(total[:, None]).to(products.dtype)

    def _weigh(self, products: Tensor, softcap: float, temperatures: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return weigh(products, softcap, temperatures)


def weigh(products: Tensor, softcap: float, temperatures: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """From the head's raw products [rows, vocabulary], which it may overwrite.

    Returns the probs, and for each row their sum, the entropy and the best token.
    """
    capped = products.float().div_(softcap).tanh_()
    peak, best = _peak(capped)
    logits = capped.sub_(peak).mul_(softcap / temperatures[:, None]).clamp_(min=_LOWEST_LOGIT)
    probs = logits.exp()
    total = probs.sum(dim=-1)
    entropy = total.log() - logits.mul_(probs).sum(dim=-1) / total
    return probs, total, entropy, best


def shape_rows(probs: Tensor, settings: DrawSettings) -> Tensor:
    """Apply each row's temperature and limits. `probs` are left as they are."""
    shaped = probs
    for rows, temperature, limits in settings.groups():
        is_unchanged = temperature == 1 and limits == NO_LIMITS
        if is_unchanged or temperature == 0:
            continue
        if shaped is probs:
            shaped = probs.clone()
        shaped[rows] = truncate(_tempered(probs[rows], temperature), **limits)
    return shaped


def _tempered(probs: Tensor, temperature: float) -> Tensor:
    if temperature == 1:
        return probs
    return probs.log().div_(max(temperature, LOWEST_TEMPERATURE)).clamp_(min=_LOWEST_LOGIT).exp_()


def truncate(probs: Tensor, *, top_k: int, top_p: float, min_p: float) -> Tensor:
    """In transformers' order."""
    probs = _nucleus(probs, top_k, top_p)
    if min_p:
        probs = probs * (probs >= min_p)
    return probs


def _nucleus(probs: Tensor, top_k: int, top_p: float) -> Tensor:
    """Keep the `top_k` likeliest, and of those the fewest that hold `top_p` of their mass. Ties are all kept."""
    if top_k == 0 and top_p == 1:
        return probs
    vocabulary_size = probs.shape[1]
    likeliest = probs.topk(min(top_k or _FIRST_CANDIDATES, vocabulary_size), dim=-1).values
    if top_k:
        wanted = top_p * likeliest.sum(dim=-1, keepdim=True)
        return probs * (probs >= _floor_for(likeliest, wanted))
    wanted = top_p * probs.sum(dim=-1, keepdim=True)
    floor = _floor_for(likeliest, wanted)
    is_flat = likeliest.sum(dim=-1) < wanted[:, 0]
    if is_flat.any():
        whole_rows = probs[is_flat].sort(dim=-1, descending=True).values
        floor[is_flat] = _floor_for(whole_rows, wanted[is_flat])
    return probs * (probs >= floor)


def _floor_for(likeliest: Tensor, mass: Tensor) -> Tensor:
    before = (likeliest.cumsum(dim=-1) < mass).sum(dim=-1, keepdim=True)
    return likeliest.gather(1, before.clamp(max=likeliest.shape[1] - 1))


def draw(probs: Tensor, uniforms: Tensor) -> Tensor:
    """Invert each row's distribution at a number in [0, 1): first among groups of tokens, then within one."""
    groups = _grouped(probs)
    group, left = invert(groups.sum(dim=-1), uniforms)
    within, _ = invert(groups[torch.arange(len(probs), device=probs.device), group], left)
    return group * groups.shape[2] + within


def accept(entropy: Tensor, bounds: Tensor, canvas_starts: Tensor, canvas_stops: Tensor, max_width: int) -> Tensor:
    """A canvas keeps its surest positions, for as long as the entropies before each sum to at most its bound.

    All are [rows]. Each row compares itself with the rest of its canvas, so canvases of any width need no sorting.
    """
    others = canvas_starts[:, None] + torch.arange(max_width, device=entropy.device)  # [rows, max_width]
    theirs = entropy[others.clamp(max=len(entropy) - 1)]
    own = entropy[:, None]
    earlier = others < torch.arange(len(entropy), device=entropy.device)[:, None]
    surer = torch.where(earlier, theirs <= own, theirs < own) & (others < canvas_stops[:, None])
    return torch.where(surer, theirs, 0).sum(dim=-1) <= bounds


def invert(probs: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """The entry that each number falls in, and how far into it."""
    ends = probs.double().cumsum(dim=-1)
    target = uniforms[:, None].double().clamp(0, 1 - 1e-12) * ends[:, -1:]
    index = (ends <= target).sum(dim=-1, keepdim=True).clamp_(max=probs.shape[1] - 1)
    share = 1 - (ends.gather(1, index) - target) / probs.gather(1, index)
    return index[:, 0], share[:, 0]


def _peak(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's largest value [rows, 1] and its index. On a CPU amax is many times faster than argmax."""
    groups = _grouped(logits)
    peak, group = groups.amax(dim=-1).max(dim=-1, keepdim=True)
    within = groups.gather(1, group[:, :, None].expand(-1, 1, groups.shape[2])).argmax(dim=-1)
    return peak, (group * groups.shape[2] + within)[:, 0]


def _grouped(rows: Tensor) -> Tensor:
    width = rows.shape[1]
    group = max(size for size in range(1, _LARGEST_GROUP + 1) if width % size == 0)
    return rows.unflatten(1, (-1, group))
