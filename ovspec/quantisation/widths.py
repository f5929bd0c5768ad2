"""Spends a model's spare bits on the matrices where they save the most."""

import heapq
from collections.abc import Mapping

from ovspec.graph.weights import Grid, Weight
from ovspec.quantisation.compact import GROUP_SIZE, compact_grid
from ovspec.quantisation.compression import Compression
from ovspec.quantisation.rounding import integer_grid

# Bits for each weight in llama.cpp's Q4_K_M, which is the size that people expect of four bits.
_Q4_K_M_LAYERS = 4.78  # just under, to leave room for a bundle's small files
_Q4_K_M_LM_HEAD = 6.5625


def choose_grids(
    losses: Mapping[Weight, float], lm_head: Weight, compression: Compression, *, mixes_widths: bool
) -> dict[Weight, Grid]:
    """`losses` say what each matrix would lose at four bits. `lm_head` is in the format in which it will be stored.

    If it `mixes_widths`, matrices get compact grids, up to Q4_K_M's size. Otherwise some get eight bits, by the ratio.
    """
    ladders = {weight: ladder_of(weight, compression, mixes_widths) for weight in losses}
    count = sum(weight.size for weight in losses)
    if mixes_widths:
        spare = count * _Q4_K_M_LAYERS - sum(weight.size * ladders[weight][0].bits_per_weight for weight in losses)
        spare -= lm_head.size * (lm_head.bits_per_weight - _Q4_K_M_LM_HEAD)
    else:
        spare = count * (1 - (compression.ratio or 1))

    def cost(weight: Weight, narrow: Grid, wide: Grid) -> float:
        """In bits, or for a ratio in weights."""
        return weight.size * (wide.bits_per_weight - narrow.bits_per_weight if mixes_widths else 1)

    def offer(number: int, weight: Weight) -> None:
        if len(ladders[weight]) > 1:
            narrow, wide, *_ = ladders[weight]
            saving = losses[weight] * (_relative_loss(narrow) - _relative_loss(wide))
            heapq.heappush(offers, (-saving / cost(weight, narrow, wide), number, weight))

    offers: list[tuple[float, int, Weight]] = []
    for number, weight in enumerate(losses):
        offer(number, weight)
    while offers:
        _, number, weight = heapq.heappop(offers)
        price = cost(weight, *ladders[weight][:2])
        if price <= spare:
            spare -= price
            del ladders[weight][0]
            offer(number, weight)
    return {weight: ladder[0] for weight, ladder in ladders.items()}


def ladder_of(weight: Weight, compression: Compression, mixes_widths: bool) -> list[Grid]:
    """The grids that it may get, the narrowest first."""
    inputs = weight.shape[1]
    eight = integer_grid(8, inputs, symmetric=compression.sym)
    if mixes_widths and inputs % GROUP_SIZE == 0:
        return [*(compact_grid(bits, inputs) for bits in (4, 5, 6)), eight]
    four = compression.format_for(weight, least_bits=4)
    assert isinstance(four, Grid)
    return [four, eight]


def _relative_loss(grid: Grid) -> float:
    """Against four bits. It goes with the square of a step."""
    return (15 / (2**grid.bits - 1)) ** 2
