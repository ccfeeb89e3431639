"""The XMX gemm's tiles. They follow from counts of registers and threads, not from timings."""

from collections.abc import Iterator
from typing import NamedTuple

from ...._codegen.problem import GemmProblem
from ...._core.device_facts import DeviceFacts
from ...._core.extents import RUNTIME, ceil_div
from ..xmx import resident_subgroups
from .xmx_operands import decodes_weights, scales_groups, step_of, sums_rows

_FEW_ROWS = 32
"""Up to here one sub-group takes all rows, and the time goes into reading the weights."""
_TYPICAL_EXTENT = 4096
_SUBGROUPS = 16
"""Of a work-group, unless they all split K."""
_MAX_SPLITS = 32
_SHORTEST_SPLIT = 128


class Tile(NamedTuple):
    rows: int
    columns: int
    """Of one sub-group."""
    step: int
    subgroups_m: int
    subgroups_n: int
    splits: int
    """The sub-groups that share the K of the same rows and columns."""

    @property
    def subgroups(self) -> int:
        return self.subgroups_m * self.subgroups_n * self.splits

    @property
    def fragment_rows(self) -> int:
        return min(self.rows, 8)

    @property
    def large_grf(self) -> bool:
        return self.rows > 8

    @property
    def local_bytes(self) -> int:
        return 4 * self.subgroups * self.fragment_rows * self.columns


def tiles(problem: GemmProblem, facts: DeviceFacts, lanes: int) -> list[Tile]:
    """The largest shape that fills half of the device comes first; the rest are for the tuner."""
    n, k = (_TYPICAL_EXTENT if extent == RUNTIME else extent for extent in (problem.n, problem.k))
    most_splits = _MAX_SPLITS if problem.rows <= _FEW_ROWS else 4
    most_splits = min(most_splits, k // max(_SHORTEST_SPLIT, problem.k_common_group))
    ranked = []
    for order, (rows, fragments, depth) in enumerate(_shapes(problem, lanes)):
        alone = Tile(rows, fragments * lanes, step_of(problem, depth), 1, 1, 1)
        down, across = ceil_div(problem.rows, rows), ceil_div(n, alone.columns)
        count = max(problem.batch, 1) * down * across
        resident = resident_subgroups(facts, alone.large_grf)
        wanted = _power_of_two(min(most_splits, resident // count))
        shortfall = max(0, resident // 2 - count * wanted)
        for splits in (1 << power for power in range(_MAX_SPLITS.bit_length())):
            subgroups_m = _power_of_two(min(4, down, _SUBGROUPS // splits))
            subgroups_n = _power_of_two(min(4, across, _SUBGROUPS // splits // subgroups_m))
            tile = alone._replace(subgroups_m=subgroups_m, subgroups_n=subgroups_n, splits=splits)
            distance = abs(splits.bit_length() - wanted.bit_length())
            if splits <= 2 * wanted and _fits(tile, facts, lanes):
                ranked.append(((distance, shortfall, order), tile))
    return [tile for _, tile in sorted(ranked)]


def _shapes(problem: GemmProblem, lanes: int) -> Iterator[tuple[int, int, int]]:
    """A sub-group's rows, its fragments along N, and its fragments along K; the largest first."""
    if problem.rows <= 8:
        rows = next(rows for rows in (1, 4, 8) if problem.rows <= rows)
        depth = 4 if rows == 1 and problem.weights.dtype.bits <= 8 else 2
        yield from ((rows, 2, depth), (rows, 1, depth))
        return
    if problem.rows <= _FEW_ROWS:
        rows = 16 if problem.rows <= 16 else 32
        yield from ((rows, 2, 2), (rows, 1, 2))
        return
    depth = 2 if lanes == 16 else 1  # A fragment of A takes twice the registers on 8 lanes.
    if not (scales_groups(problem) or sums_rows(problem)):
        # Sums fill half of the registers. A tall tile decodes each weight for more rows.
        yield (64, 2, depth) if decodes_weights(problem) else (32, 4, depth)
    yield 32, 2, depth


def _fits(tile: Tile, facts: DeviceFacts, lanes: int) -> bool:
    work_items = facts.max_work_group // (2 if tile.large_grf else 1)
    return tile.subgroups * lanes <= work_items and tile.local_bytes <= facts.local_memory


def _power_of_two(limit: int) -> int:
    return 1 << max(limit, 1).bit_length() - 1
