"""Tile shapes with what they cost, and the rules that choose among them."""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

from ...._codegen.problem import GemmProblem
from ...._core.device_facts import DeviceFacts
from ...._core.extents import RUNTIME, ceil_div

_MAX_SPLITS = (1, 2, 4, 8)
_LEAST_SPLIT_BYTES = 1024
"""A shorter part of K saves less time than adding up the parts takes."""
_READ_RATE = 23_500
"""A multiprocessor's share of the memory's bandwidth, in bytes a microsecond."""
_UNKNOWN_EXTENT = 2048
"""What tiles are chosen for when N or K is RUNTIME."""


class Schedule(NamedTuple):
    """See tile_scheduler.h."""

    whole_tiles: int
    split_tiles: int
    splits: int

    @property
    def split_count(self) -> int:
        return self.split_tiles * self.splits


class Tile(NamedTuple):
    m: int
    n: int
    k_bytes: int
    """The depth of a stage, in bytes of src."""
    max_splits: int

    def schedule(self, batch: int, m: int, n: int, k_bytes: int, resident: int) -> Schedule:
        """Splits the tiles of a last, thin wave, so that all their splits run at once."""
        tiles = batch * ceil_div(m, self.m) * ceil_div(n, self.n)
        last_wave = tiles % resident
        splits = min(self.max_splits, resident // max(last_wave, 1), k_bytes // _LEAST_SPLIT_BYTES)
        if splits < 2 or not last_wave:
            return Schedule(tiles, 0, 1)
        return Schedule(tiles - last_wave, last_wave, splits)


class Shape(NamedTuple):
    """A tile, and the microseconds that one work-group takes with it."""

    m: int
    n: int
    k_bytes: int
    per_kilobyte: float
    """For each 1024 bytes of src along K."""
    finish: float
    """To store its results."""
    join: float
    """To add up the parts of a split K."""
    resident: int = 1
    """How many such work-groups share a multiprocessor."""

    def schedules(
        self, batch: int, m: int, n: int, k_bytes: int, units: int
    ) -> dict[Schedule, Tile]:
        """Each with the tile of fewest splits that gives it."""
        found: dict[Schedule, Tile] = {}
        for max_splits in _MAX_SPLITS:
            tile = Tile(self.m, self.n, self.k_bytes, max_splits)
            found.setdefault(tile.schedule(batch, m, n, k_bytes, self.resident * units), tile)
        return found

    def time(self, schedule: Schedule, k_bytes: int, units: int, reading: float = 0) -> float:
        """On `units` multiprocessors, if the operands take `reading` to arrive."""
        waves = ceil_div(schedule.whole_tiles, self.resident * units)
        is_split = bool(schedule.split_tiles)
        summing = (waves + is_split / schedule.splits) * self.per_kilobyte * k_bytes / 1024
        ending = (waves + is_split) * self.finish + is_split * self.join
        return overlapped(summing, reading) + ending


Shapes = tuple[Shape, ...]


def _shapes(
    per_kilobyte: Mapping[tuple[int, int], Mapping[int, float]],
    finish: tuple[float, float],
    join: tuple[float, float],
) -> Shapes:
    """`per_kilobyte` goes by (n, k_bytes), then m. The others are a constant, and one per 128²."""

    def at(cost: tuple[float, float], area: int) -> float:
        return cost[0] + cost[1] * area / 128**2

    return tuple(
        Shape(m, n, k_bytes, cost, at(finish, m * n), at(join, m * n))
        for (n, k_bytes), costs in per_kilobyte.items()
        for m, cost in costs.items()
    )


# For an H100. `python benchmarks/fit_costs.py wgmma_packed` fits the first table again, and so on.
WGMMA_PACKED = _shapes(
    {
        (64, 512): {32: 0.71, 48: 0.86, 64: 0.91, 80: 1.11, 96: 1.24},
        (64, 256): {112: 1.39, 128: 1.5, 144: 1.69, 160: 1.81, 176: 2.1, 192: 2.22},
        (128, 512): {32: 1.28, 48: 1.48},
        (128, 256): {64: 1.75, 80: 1.96, 96: 2.17, 112: 2.41, 128: 2.65, 144: 2.94, 160: 3.23,
                     176: 3.53, 192: 3.83},
        (128, 128): {208: 4.26, 224: 4.55, 240: 4.85, 256: 5.12},
        (256, 256): {32: 2.6, 64: 3.28, 96: 4.1, 128: 5.14},
    },
    finish=(0.85, 0.8),
    join=(1.6, 2.1),
)  # fmt: skip
WGMMA_DENSE = _shapes(
    {
        (64, 128): {64: 1.44, 128: 1.94, 192: 2.44},
        (128, 128): {64: 1.83, 128: 2.56, 192: 3.21},
        (192, 128): {128: 3.15},
        (256, 128): {64: 2.58, 128: 4.1},
    },
    finish=(0.3, 1.05),
    join=(2.6, 2.0),
)
WGMMA_BYTES = _shapes(
    {
        (64, 256): {64: 2.2, 128: 3.4},
        (128, 256): {32: 2.2, 64: 2.65, 96: 3.3, 128: 3.85},
    },
    finish=(0.85, 0.8),
    join=(1.6, 2.1),
)
MMA_PACKED: Shapes = (
    Shape(32, 128, 128, 4.05, 0.5, 3.0, 2),
    Shape(64, 128, 64, 6.5, 0.8, 3.0, 2),
    Shape(128, 128, 64, 11.9, 1.5, 4.0, 2),
)
MMA_BYTES: Shapes = (Shape(32, 128, 128, 4.5, 0.5, 3.0, 2), Shape(64, 128, 128, 7.0, 0.8, 3.0, 2))
MMA_DENSE: Shapes = (
    Shape(32, 128, 64, 4.85, 0.5, 3.0, 2),
    Shape(64, 128, 64, 6.35, 0.8, 3.0, 2),
    Shape(128, 64, 64, 6.2, 0.8, 3.0, 2),
    Shape(128, 128, 64, 9.55, 1.5, 4.0, 2),
    Shape(128, 256, 64, 9.25, 2.0, 5.0),
)


def ranked(
    shapes: Shapes, problem: GemmProblem, facts: DeviceFacts, element_bytes: int
) -> Mapping[Tile, float]:
    """The tiles with their estimated times, fastest first."""
    batch, m, k, n = likely_extents(problem)
    reading, may_split = reading_time(problem, facts), not problem.is_ragged
    return _ranked(shapes, may_split, batch, m, n, k * element_bytes, facts.compute_units, reading)


@functools.lru_cache(maxsize=1024)
def _ranked(
    shapes: Shapes,
    may_split: bool,
    batch: int,
    m: int,
    n: int,
    k_bytes: int,
    units: int,
    reading: float,
) -> Mapping[Tile, float]:
    times = (
        (shape.time(schedule, k_bytes, units, reading), tile)
        for shape in shapes
        for schedule, tile in shape.schedules(batch, m, n, k_bytes, units).items()
        if may_split or tile.max_splits == 1
    )
    return {tile: time for time, tile in sorted(times)}


@functools.lru_cache(maxsize=64)  # A call asks for its grid, each value and each buffer.
def fastest_schedule(
    shape: Shape, batch: int, m: int, n: int, k_bytes: int, units: int
) -> Schedule:
    schedules = shape.schedules(batch, m, n, k_bytes, units)
    return min(schedules, key=lambda each: shape.time(each, k_bytes, units))


def likely_extents(problem: GemmProblem) -> tuple[int, int, int, int]:
    """The batch, M, K and N that tiles are chosen for."""
    k, n = (_UNKNOWN_EXTENT if extent == RUNTIME else extent for extent in (problem.k, problem.n))
    batch = 1 if problem.batch == RUNTIME else problem.batch
    if problem.is_ragged and problem.m != RUNTIME:
        batch = min(batch, problem.m)
    return batch, problem.rows, k, n


def reading_time(problem: GemmProblem, facts: DeviceFacts) -> float:
    batch, m, k, n = likely_extents(problem)
    bits = batch * k * (m * problem.src.dtype.bits + n * problem.weights.dtype.bits)
    return bits / 8 / (facts.compute_units * _READ_RATE)


def overlapped(first: float, second: float) -> float:
    """A smooth maximum of compute time and memory time."""
    return math.pow(first**4 + second**4, 0.25)
