"""Tile shapes with what they cost, and the rules that choose among them."""

import functools
from typing import NamedTuple

from ..._device_facts import DeviceFacts
from ..._extents import RUNTIME, ceil_div
from ..problem import GemmProblem

DECODE_ROWS = 16
_LEAST_SPLIT_BYTES = 1024
"""A shorter part of K saves less time than adding up the parts takes."""
_UNKNOWN_EXTENT = 2048
"""What tiles are chosen for when N or K is RUNTIME."""


class DecodeTile(NamedTuple):
    """See decode.cl."""

    octets: int
    strips: int
    warps: int
    units: int
    prefetches: int
    copies_tokens: int = False


class Schedule(NamedTuple):
    """See tile_order.h."""

    whole_tiles: int
    split_tiles: int
    splits: int

    @property
    def split_pieces(self) -> int:
        return self.split_tiles * self.splits


class Tile(NamedTuple):
    m: int
    n: int
    k_bytes: int
    """The depth of a stage, in bytes of src."""
    max_splits: int

    def schedule(self, batch: int, m: int, n: int, k_bytes: int, resident: int) -> Schedule:
        """Splits the tiles of a last, thin wave. All their pieces must run at once."""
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


Shapes = tuple[Shape, ...]

# Measured on an H100. Only their ratios matter.
WGMMA_PACKED = (
    Shape(32, 128, 512, 1.9, 0.3, 4.0),
    Shape(32, 256, 256, 3.05, 0.4, 4.5),
    Shape(64, 128, 256, 2.3, 0.4, 4.5),
    Shape(64, 256, 256, 3.7, 0.7, 5.5),
    Shape(96, 128, 256, 2.65, 0.55, 5.2),
    Shape(96, 256, 256, 4.7, 1.0, 7.2),
    Shape(128, 128, 256, 3.2, 0.7, 6.0),
    Shape(128, 256, 256, 5.6, 1.4, 9.0),
    Shape(160, 128, 256, 3.7, 0.9, 6.7),
    Shape(192, 128, 256, 4.25, 1.05, 7.5),
    Shape(224, 128, 128, 5.1, 1.2, 8.2),
    Shape(256, 128, 128, 5.5, 1.4, 9.0),
)
WGMMA_DENSE = (
    Shape(64, 64, 128, 1.8, 0.3, 8.0),
    Shape(64, 128, 128, 2.0, 0.4, 8.0),
    Shape(64, 256, 128, 3.2, 0.7, 8.0),
    Shape(128, 64, 128, 2.0, 0.4, 8.0),
    Shape(128, 128, 128, 2.9, 0.7, 8.0),
    Shape(128, 256, 128, 5.3, 1.4, 10.0),
)
MMA_PACKED = (
    Shape(32, 128, 128, 3.5, 0.5, 3.0),
    Shape(64, 128, 64, 5.5, 0.8, 3.0),
    Shape(128, 128, 64, 9.0, 1.5, 4.0),
)
MMA_DENSE = (
    Shape(32, 128, 64, 4.0, 0.5, 3.0),
    Shape(64, 128, 64, 5.5, 0.8, 3.0),
    Shape(128, 128, 64, 9.0, 1.5, 4.0),
)


def ranked(
    shapes: Shapes, problem: GemmProblem, element_bytes: int, resident: int
) -> tuple[Tile, ...]:
    """The tiles by their estimated time."""
    n, k = _known(problem.n, _UNKNOWN_EXTENT), _known(problem.k, _UNKNOWN_EXTENT)
    return _ranked(shapes, _known(problem.batch, 1), problem.rows, n, k * element_bytes, resident)


@functools.lru_cache(maxsize=1024)
def _ranked(
    shapes: Shapes, batch: int, m: int, n: int, k_bytes: int, resident: int
) -> tuple[Tile, ...]:
    times: dict[tuple[Shape, Schedule], tuple[float, Tile]] = {}
    for shape in shapes:
        for max_splits in (1, 2, 4, 8):
            tile = Tile(shape.m, shape.n, shape.k_bytes, max_splits)
            schedule = tile.schedule(batch, m, n, k_bytes, resident)
            summing = shape.per_kilobyte * k_bytes / 1024
            time = ceil_div(schedule.whole_tiles, resident) * (summing + shape.finish)
            if schedule.split_tiles:
                time += summing / schedule.splits + shape.finish + shape.join
            times.setdefault((shape, schedule), (time, tile))
    return tuple(tile for _, tile in sorted(times.values()))


def decode_tiles(problem: GemmProblem, facts: DeviceFacts) -> list[DecodeTile]:
    """The rule's choice, and then the others. Fewer strips need more warps to fill the device."""
    octets = 1 if problem.rows <= 8 else 2
    units = max(1, 16 // problem.weights.dtype.bits)
    strips_per_unit = ceil_div(problem.n, 32) * _known(problem.batch, 1) / facts.compute_units
    wanted = (32 if strips_per_unit <= 1 else 16 if strips_per_unit <= 2 else 8) // octets
    steps = ceil_div(problem.k, 32 * units)
    counts = [warps for warps in (32 // octets, 16 // octets, 8 // octets, 2) if warps < 2 * steps]
    tiles = [
        DecodeTile(octets, 1, warps, units, prefetches)
        for warps in counts or [1]
        # A second step in registers would spill in the largest work-groups.
        for prefetches in (False, True)[: 1 + (warps * octets < 32)]
    ]
    tiles.sort(key=lambda t: (abs(t.warps - wanted), t.prefetches != (octets == 2)))
    if octets == 1 or units == 1 or not _has_token_lines(problem):
        return tiles
    # Work-groups that share a multiprocessor find each other's tokens in its cache.
    copying = [DecodeTile(octets, 1, tiles[0].warps, 2, prefetches=True, copies_tokens=True)]
    return copying + tiles if strips_per_unit <= 1 else tiles + copying


def _has_token_lines(problem: GemmProblem) -> bool:
    src = problem.src
    is_strided = src.stride(-1) == 1 and src.stride(-2) is not None
    return is_strided and src.is_aligned(-1, 8) and problem.k % 8 == 0


def _known(extent: int, guess: int) -> int:
    return guess if extent == RUNTIME else extent
