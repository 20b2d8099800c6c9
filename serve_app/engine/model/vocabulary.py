"""The embedding and the head, whose rows the ranks share out.

A draw needs a position's logits for the whole vocabulary. So the ranks swap them: each gives up its tokens of all the
positions, and gets all the tokens of some positions. The samplers then run as they do on one card.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from serve_app.engine.kernels.causal_sampler import CausalSampler, DrawMetadata, DrawTables
from serve_app.engine.kernels.sampler import Sampler, SamplingMetadata
from serve_app.engine.model.weights import Weights

_ALIGNMENT = 4  # rows. Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes.
_SUMMARY_LINES = 4
_ENTROPY = 3  # its line


def embed(token_ids: Tensor, weights: Weights) -> Tensor:
    """Only the leader's `token_ids` count."""
    ranks = weights.ranks
    embedding = weights.embedding
    if ranks.count == 1:
        return embedding.index_select(0, token_ids)
    own_ids = ranks.broadcast(token_ids) - ranks.rank * len(embedding)
    nearest = own_ids.clamp(0, len(embedding) - 1)
    rows = embedding.index_select(0, nearest).masked_fill_((own_ids != nearest)[:, None], 0)
    return ranks.all_reduce(rows)


def whole_products(hidden: Tensor, weights: Weights) -> Tensor:
    """[rows, vocabulary], on every rank."""
    return _side_by_side(weights.ranks.all_gather(hidden @ weights.embedding.T), weights)


def sample(hidden: Tensor, sampling: SamplingMetadata, weights: Weights, sampler: Sampler) -> tuple[Tensor, Tensor]:
    """As `Sampler.sample`."""
    embedding = weights.embedding
    if weights.ranks.count == 1:
        return sampler.sample(hidden, embedding, weights.softcap, sampling)
    summaries = []
    expected = torch.empty_like(hidden)
    for rows in sampler.tiles(hidden):
        products = hidden[rows] @ embedding.T
        summary, peaks = _summarize(products, sampling[rows], weights, sampler)
        temperatures = sampling.scheduled_temperatures[rows]
        sampler.expect(products, embedding, weights.softcap, temperatures, peaks, summary, expected[rows])
        summaries.append(summary)
    return torch.cat(summaries, dim=1), weights.ranks.all_reduce(expected)


def raw_entropy(hidden: Tensor, sampling: SamplingMetadata, weights: Weights, sampler: Sampler) -> Tensor:
    """[rows], before any temperature."""
    zeros = torch.zeros_like(sampling.temperatures)
    plain = replace(sampling, scheduled_temperatures=zeros + 1, temperatures=zeros)
    entropies = []
    for rows in sampler.tiles(hidden):
        summary, _ = _summarize(hidden[rows] @ weights.embedding.T, plain[rows], weights, sampler)
        entropies.append(summary[_ENTROPY])
    return torch.cat(entropies)


def draw(hidden: Tensor, draws: DrawMetadata, tables: DrawTables, weights: Weights, sampler: CausalSampler) -> Tensor:
    """As `CausalSampler.draw`. Only the leader has the tables, so only its result means anything."""
    if weights.ranks.count == 1:
        return sampler.draw(hidden, weights.embedding, weights.softcap, draws, tables)
    drawn = hidden.new_empty(2, len(draws), dtype=torch.int32)
    hidden = hidden.index_select(0, draws.rows)
    for start in range(0, len(draws), sampler.tile_rows):
        tile = slice(start, start + sampler.tile_rows)
        products = whole_products(hidden[tile], weights)
        if weights.ranks.is_leader:
            sampler.draw_tile(products, weights.softcap, draws[tile], tables, drawn[:, tile])
    return drawn


def _summarize(
    products: Tensor, sampling: SamplingMetadata, weights: Weights, sampler: Sampler
) -> tuple[Tensor, Tensor]:
    """From this rank's products, the summary of every row and its highest product."""
    ranks = weights.ranks
    rows = len(products)
    spare = -rows % (_ALIGNMENT * ranks.count)
    share = (rows + spare) // ranks.count
    if spare:
        products = pad(products, (0, 0, 0, spare))
    received = ranks.all_to_all(products.view(ranks.count, share, -1))
    lines = products.new_zeros(_SUMMARY_LINES + 1, rows + spare, dtype=torch.float32)
    own = slice(ranks.rank * share, min((ranks.rank + 1) * share, rows))
    if own.start < own.stop:
        whole = _side_by_side(received[:, : own.stop - own.start], weights)
        lines[_SUMMARY_LINES, own] = sampler.summarize(
            whole, weights.softcap, sampling[own], lines[:_SUMMARY_LINES, own]
        )
    lines = ranks.all_reduce(lines)[:, :rows]
    return lines[:_SUMMARY_LINES], lines[_SUMMARY_LINES]


def _side_by_side(by_rank: Tensor, weights: Weights) -> Tensor:
    """[ranks, rows, a rank's tokens] to [rows, vocabulary]. The last rank's tokens may end in padding."""
    return by_rank.transpose(0, 1).flatten(1)[:, : weights.vocabulary_size].contiguous()
