"""The CPU gemm for a few rows, where reading and decoding the weights is most of the work."""

from .._device_facts import DeviceFacts
from .._dtypes import DType
from .._extents import RUNTIME, is_multiple
from ..gpu.kernel import Launch, require
from ..gpu.problem import GemmProblem
from ..gpu.source import Source
from .tiles import (
    Blocking,
    CpuGemm,
    has_integer_terms,
    has_nibble_words,
    has_runs_of_eight,
    weights_piece,
)

_TALLEST_STRIP = 4
_TILE_ROWS = 16
_SHORTEST_K = 32
"""Below it, sum(x * q) - zero * sum(x) too often cancels to little more than its rounding."""
_SLOW_TO_DECODE = (DType.f8_e4m3, DType.f4_e2m1, DType.e8m0, DType.u4, DType.s4)


class GemmStream(CpuGemm):
    name = "cpu:gemm:stream"

    def check(self, problem: GemmProblem, facts: DeviceFacts) -> None:
        super().check(problem, facts)
        if has_nibble_words(problem):
            require(not has_integer_terms(problem), "packed 4-bit weights need s32 sums here")
            require(problem.k >= _SHORTEST_K, f"K={problem.k!r} is below {_SHORTEST_K}")
            return
        weights = problem.weights
        k, n = weights.axes[-2:]
        require(
            has_runs_of_eight(weights, -1) and not k.blocks,
            f"the rows of weights {weights.desc} are not contiguous",
        )
        require(is_multiple(n.padded, 8), f"N={n.padded!r} is not a known multiple of 8")

    def drawback(self, problem: GemmProblem, facts: DeviceFacts) -> str | None:
        limit = _most_rows(problem)
        if problem.rows > limit:
            return f"M={problem.rows} is above {limit}, which repays decoding into the cache"
        return None

    def launches(self, problem: GemmProblem, facts: DeviceFacts) -> list[Launch]:
        source = Source(problem, facts)
        heights = _strip_heights(problem)
        piece = weights_piece(problem)
        if has_nibble_words(problem):
            # The zero point is taken off each piece's sum; short pieces keep that sum small.
            piece = piece or 256
        else:
            stride = source.expression("row_stride", lambda p: p.weights.axes[-2].stride)
            source.define(ROW_STRIDE=stride)
        # Rows that lie far apart are read a few at a time, from end to end of the tile.
        is_one_run = bool(problem.weights.axes[-1].blocks) or 0 < problem.n <= 128
        source.define(
            PIECE=piece,
            HEIGHTS=sum(1 << height for height in heights),
            PREFETCH_BYTES=4096 if is_one_run else 256,
        )
        blocking = Blocking(
            height=max(heights),
            max_rows=_TILE_ROWS,
            max_columns=512 if is_one_run else 2048,
            depth=4096 if is_one_run else 16,
            facts=facts,
        )
        return [blocking.launch(source, problem, "gemm_stream")]


def _most_rows(problem: GemmProblem) -> int:
    """Each strip of rows decodes the weights again."""
    if has_nibble_words(problem):
        return 32
    if problem.weights.dtype in _SLOW_TO_DECODE:
        return _TALLEST_STRIP
    return 16 if problem.weights.axes[-1].blocks else 8


def _strip_heights(problem: GemmProblem) -> set[int]:
    """Each height is more code to compile, so a known M gets only those that it uses."""
    tallest = min(problem.rows, _TALLEST_STRIP)
    if problem.m == RUNTIME:
        return set(range(1, tallest + 1))
    return {tallest, problem.m % tallest or tallest}
