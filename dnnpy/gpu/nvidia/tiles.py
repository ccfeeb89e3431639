"""Tile shapes, and the rules that choose among them."""

import attrs

from ..._device_facts import DeviceFacts
from ..._extents import RUNTIME, ceil_div
from ..problem import GemmProblem

DECODE_ROWS = 16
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
    ahead: int = 0


@attrs.frozen
class Tile:
    m: int
    n: int
    k_bytes: int
    """The depth of a stage, in bytes of src."""
    cluster: int = 1
    max_splits: int = 16

    def count(self, batch: int, m: int, n: int) -> int:
        return batch * ceil_div(m, self.m * self.cluster) * self.cluster * ceil_div(n, self.n)

    def splits(self, tiles: int, k_bytes: int, multiprocessors: int) -> int:
        """Into how many parts K is cut. All of them must run at once, and each be worth its sum."""
        return max(1, min(self.max_splits, multiprocessors // tiles, k_bytes // 512))


def decode_tile(problem: GemmProblem, facts: DeviceFacts) -> DecodeTile:
    octets = 1 if problem.rows <= 8 else 2
    units = max(1, 16 // problem.weights.dtype.bits)
    strips = ceil_div(problem.n, 32) * _known(problem.batch, 1)
    warps = 16 if strips <= facts.compute_units else 8 if strips <= 2 * facts.compute_units else 4
    return DecodeTile(octets, 1, warps, units, True)


def wgmma_tile(problem: GemmProblem, facts: DeviceFacts, is_packed: bool) -> Tile:
    rows = problem.rows
    if is_packed:
        return Tile(32, 256, 256) if rows <= 32 else Tile(64, 256, 256) if rows <= 64 else Tile(128, 256, 128)
    n = _known(problem.n, _UNKNOWN_EXTENT)
    return Tile(128 if rows > 64 else 64, 256 if n > 128 else 128 if n > 64 else 64, 128)


def _known(extent: int, guess: int) -> int:
    return guess if extent == RUNTIME else extent
