"""Tile shapes, and the rules that choose among them."""

from typing import NamedTuple

import attrs

from ..._device_facts import DeviceFacts
from ..._extents import RUNTIME, ceil_div
from ..problem import GemmProblem

DECODE_ROWS = 16
_LEAST_SPLIT_BYTES = 1024
"""A shorter part of K saves less time than adding up the parts takes."""
_UNKNOWN_EXTENT = 2048
"""What tiles are chosen for when N or K is RUNTIME."""


@attrs.frozen
class DecodeTile:
    """See decode.cl."""

    octets: int
    strips: int
    warps: int
    units: int
    prefetches: int


class Schedule(NamedTuple):
    """See tile_order.h."""

    whole_tiles: int
    split_tiles: int
    splits: int

    @property
    def split_pieces(self) -> int:
        return self.split_tiles * self.splits


@attrs.frozen
class Tile:
    m: int
    n: int
    k_bytes: int
    """The depth of a stage, in bytes of src."""
    max_splits: int = 8
    experiment: int = 0

    def schedule(self, batch: int, m: int, n: int, k_bytes: int, resident: int) -> Schedule:
        """Splits the tiles of a last, thin wave. All their pieces must run at once."""
        tiles = batch * ceil_div(m, self.m) * ceil_div(n, self.n)
        last_wave = tiles % resident
        splits = min(self.max_splits, resident // max(last_wave, 1), k_bytes // _LEAST_SPLIT_BYTES)
        if splits < 2 or not last_wave:
            return Schedule(tiles, 0, 1)
        return Schedule(tiles - last_wave, last_wave, splits)


def decode_tile(problem: GemmProblem, facts: DeviceFacts) -> DecodeTile:
    octets = 1 if problem.rows <= 8 else 2
    units = max(1, 16 // problem.weights.dtype.bits)
    strips = ceil_div(problem.n, 32) * _known(problem.batch, 1)
    if octets == 1:
        return DecodeTile(
            1,
            1,
            32 if strips <= facts.compute_units else 16 if strips <= 2 * facts.compute_units else 8,
            units,
            False,
        )
    warps = 16 if strips <= facts.compute_units else 8 if strips <= 2 * facts.compute_units else 4
    return DecodeTile(octets, 1, warps, units, warps < 16)


def wgmma_tile(problem: GemmProblem, facts: DeviceFacts, is_packed: bool) -> Tile:
    rows = problem.rows
    if is_packed:
        return (
            Tile(32, 256, 256)
            if rows <= 32
            else Tile(64, 256, 256)
            if rows <= 64
            else Tile(128, 256, 128)
        )
    n = _known(problem.n, _UNKNOWN_EXTENT)
    return Tile(128 if rows > 64 else 64, 256 if n > 128 else 128 if n > 64 else 64, 128)


def _known(extent: int, guess: int) -> int:
    return guess if extent == RUNTIME else extent
