"""The gemm for any GPU: tiles in local memory, and a block of dst in each work-item's registers."""

from collections.abc import Mapping
from typing import NamedTuple

from ...._codegen.kernel import Launch, require
from ...._codegen.problem import BLOCK_FEATURES, PATCHES, RAGGED, RAGGED_K, GemmProblem
from ...._codegen.tunable import TunableGemm
from ...._core.device_facts import DeviceFacts
from ...._core.extents import ceil_div, is_multiple
from ...._core.memory_desc import MemoryDesc
from . import gemm_sums
from .gemm_sums import RUN, GemmSource, Split, typical, typical_batch

_SHORTEST_SHARE = 128


class Tile(NamedTuple):
    """tiled.cl has the diagram."""

    m: int
    n: int
    depth: int
    item_m: int

    @property
    def threads(self) -> int:
        return self.m // self.item_m * self.n // RUN

    def local_bytes(self, problem: GemmProblem) -> int:
        stage = self.depth * (self.m + self.n + 8) + 64
        return 2 * stage * gemm_sums.sum_type(problem).bits // 8

    def count(self, problem: GemmProblem) -> int:
        return ceil_div(problem.rows, self.m) * ceil_div(typical(problem.n), self.n)


TILES = {
    Tile(128, 128, 16, 16): 1.0,
    Tile(64, 128, 16, 8): 0.92,
    Tile(64, 64, 16, 4): 0.85,
    Tile(32, 64, 16, 4): 0.75,
    Tile(16, 64, 16, 2): 0.55,
    Tile(16, 16, 8, 1): 0.15,
}
"""Each with its rough speed on a full H100, relative to the others. The last is an estimate."""


class GemmTiled(TunableGemm[Tile]):
    name = "generic:gemm:tiled"
    features = BLOCK_FEATURES | {PATCHES, RAGGED, RAGGED_K}

    def layouts(self, problem: GemmProblem, facts: DeviceFacts) -> Mapping[str, MemoryDesc]:
        return gemm_sums.k_contiguous_weights(problem)

    def check(self, problem: GemmProblem, facts: DeviceFacts) -> None:
        require(
            _fitting_tiles(problem, facts),
            f"no tile fits work-groups of {facts.max_work_group} with {facts.local_memory} bytes "
            "of local memory",
        )
        is_by_rows = gemm_sums.lies_along_k(problem, "src")
        require(is_by_rows or not problem.is_ragged, "groups of rows need a row-major src")

    def candidates(self, problem: GemmProblem, facts: DeviceFacts) -> list[Tile]:
        return sorted(_fitting_tiles(problem, facts), key=lambda tile: _cost(tile, problem, facts))

    def launches(self, problem: GemmProblem, facts: DeviceFacts) -> list[Launch]:
        tile, k_group = self.tile(problem, facts), _k_group(problem)

        def divides_k(size: int) -> bool:
            return is_multiple(problem.k, size) and k_group % size == 0 and not problem.is_ragged_k

        source = GemmSource(problem, facts)
        for role, name in (("lhs", "src"), ("rhs", "weights")):
            along_k = gemm_sums.lies_along_k(problem, name)
            is_even = (
                divides_k(RUN) if along_k else name == "weights" and is_multiple(problem.n, RUN)
            )
            source.operand(role, name, along_k=along_k, parameters_along_k=along_k)
            source.define(**{f"{role}_ALONG_K": along_k, f"{role}_IS_EVEN": is_even})
        source.define(
            TILE_M=tile.m,
            TILE_N=tile.n,
            DEPTH=tile.depth,
            ITEM_M=tile.item_m,
            IN_K_GROUPS=k_group > 0,
            RAGGED_K=problem.is_ragged_k,
            EVEN_DEPTH=divides_k(tile.depth),
        )

        def tiles(p: GemmProblem) -> int:
            return p.row_tiles(tile.m) * ceil_div(p.n, tile.n)

        return source.launches("gemm_tiled", tile.threads, tiles, _split(tile, problem, facts))


def _k_group(problem: GemmProblem) -> int:
    """Floating operands are dequantized as they are staged, so their sums run through all of K."""
    return problem.k_common_group if problem.sums_integers else 0


def _fitting_tiles(problem: GemmProblem, facts: DeviceFacts) -> list[Tile]:
    bits = gemm_sums.sum_type(problem).bits
    if _k_group(problem):
        bits += gemm_sums.total_type(problem).bits
    most_rows = (4 if gemm_sums.is_intel_gpu(facts) else 8) * 32 // bits
    if facts.nvidia_sm and bits == 32:  # Only there do we know that a work-item has 255 registers.
        most_rows = 16
    return [
        tile
        for tile in TILES
        if tile.threads <= facts.max_work_group
        and tile.local_bytes(problem) <= facts.local_memory
        and tile.item_m <= most_rows
    ]


def _split(tile: Tile, problem: GemmProblem, facts: DeviceFacts) -> Split:
    def shares(p: GemmProblem) -> int:
        wanted = facts.compute_units * 512 // (typical_batch(p) * tile.count(p) * tile.threads)
        return max(1, min(wanted, typical(p.k) // _SHORTEST_SHARE))

    return Split(shares, _k_group(problem) or tile.depth)


def _cost(tile: Tile, problem: GemmProblem, facts: DeviceFacts) -> float:
    """The time that the busiest compute unit takes, in multiply-adds."""
    split = _split(tile, problem, facts)
    shares = split.shares(problem)
    groups = ceil_div(typical_batch(problem) * tile.count(problem) * shares, facts.compute_units)
    groups = max(groups, 256 // tile.threads)
    return groups * tile.m * tile.n * (split.length(problem) / TILES[tile] + 64 * (shares > 1))
