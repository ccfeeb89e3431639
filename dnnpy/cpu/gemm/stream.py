"""The CPU gemm for a few rows, where reading and decoding the weights is most of the work."""

from ..._codegen.kernel import Launch, Refusal, require
from ..._codegen.problem import GemmProblem, row_bucket
from ..._codegen.source import Source
from ..._core.device_facts import DeviceFacts
from ..._core.dtypes import DType
from .tiles import (
    WITHIN_BF16,
    Blocking,
    CpuGemm,
    has_integer_operands,
    has_nibble_words,
    has_runs,
    is_zen4,
    lanes,
    weights_k_group,
)

_TILE_ROWS = 16
_SHORTEST_K = 32
"""Below it, sum(x * q) - zero * sum(x) too often cancels to little more than its rounding."""
_REREAD_ROWS = 32
"""Of weights that several strips read. They stay in L1, and the next arrive meanwhile."""
_SLOW_TO_DECODE = (DType.f8_e4m3, DType.f4_e2m1, DType.e8m0, DType.u4, DType.s4)
_STRIPS = {8: (4, 2), 16: (8, 5)}
"""By lanes: the tallest strip that fits the registers, and the tallest that spans a panel."""


class GemmStream(CpuGemm):
    name = "cpu:gemm:stream"

    def check(self, problem: GemmProblem, facts: DeviceFacts) -> None:
        super().check(problem, facts)
        if has_nibble_words(problem, facts):
            require(not has_integer_operands(problem), "packed 4-bit weights need s32 sums here")
            require(problem.k >= _SHORTEST_K, f"K={problem.k!r} is below {_SHORTEST_K}")
            return
        weights = problem.weights
        require(
            has_runs(weights, -1, facts) and not weights.axes[-2].blocks,
            f"the rows of weights {weights.desc} are not contiguous",
        )

    def drawback(self, problem: GemmProblem, facts: DeviceFacts) -> str | None:
        if multiplies_pairs(problem, facts):
            return None
        limit = _most_rows(problem, facts)
        if problem.rows > limit:
            return f"M={problem.rows} is above {limit}, which repays decoding into the cache"
        return None

    def launches(self, problem: GemmProblem, facts: DeviceFacts) -> list[Launch]:
        source = Source(problem, facts)
        tallest, tallest_wide = _STRIPS[lanes(facts)]
        heights = _strip_heights(problem, tallest)
        k_group = weights_k_group(problem)
        if has_nibble_words(problem, facts):
            # The zero point is taken off each group's sum; short groups keep that sum small.
            k_group = k_group or 256
            source.define(ZEN4=is_zen4(facts), BF16_PAIRS=multiplies_pairs(problem, facts))
        else:
            stride = source.expression("row_stride", lambda p: p.weights.axes[-2].stride)
            source.define(ROW_STRIDE=stride)
        # Rows that lie far apart are read a few at a time, from end to end of the tile.
        is_one_run = bool(problem.weights.axes[-1].blocks) or 0 < problem.n <= 128
        if is_one_run and problem.rows > tallest_wide:
            k_group = k_group or _REREAD_ROWS
        source.define(
            K_GROUP=k_group,
            HEIGHTS=sum(1 << height for height in heights),
            TALLEST_WIDE=tallest_wide,
            PREFETCH_BYTES=4096 if is_one_run else 256,
        )
        blocking = Blocking(
            height=1,
            max_rows=_tile_rows(problem),
            max_columns=2048,
            depth=4096 if is_one_run else 16,
            facts=facts,
        )
        source.define(HEIGHT=max(heights))
        return [blocking.launch(source, problem, "gemm_stream")]


def suits_stream(problem: GemmProblem, facts: DeviceFacts) -> bool:
    try:
        GemmStream().check(problem, facts)
    except Refusal:
        return False
    return not GemmStream().drawback(problem, facts)


def multiplies_pairs(problem: GemmProblem, facts: DeviceFacts) -> bool:
    """Whether bf16 dot products serve, which are twice as fast as any f32 kernel."""
    is_plain = not problem.views.keys() & {"src_scales", "src_zero_points"}
    has_instruction = is_zen4(facts) and lanes(facts) == 16 and has_nibble_words(problem, facts)
    may_round = problem.src.dtype == DType.f32 and problem.fpmath in ("bf16", "any")
    is_plain &= not problem.weights.codebook
    return has_instruction and is_plain and (may_round or problem.src.dtype in WITHIN_BF16)


def _most_rows(problem: GemmProblem, facts: DeviceFacts) -> int:
    """Each strip of rows decodes the weights again."""
    if has_nibble_words(problem, facts):
        return 128 if is_zen4(facts) else 32
    if problem.weights.dtype in _SLOW_TO_DECODE:
        return _STRIPS[lanes(facts)][0]
    return 16 if problem.weights.axes[-1].blocks else 8


def _tile_rows(problem: GemmProblem) -> int:
    """One of three, so that problems of many heights share few programs."""
    return row_bucket(problem.rows) if problem.rows <= 4 else _TILE_ROWS


def _strip_heights(problem: GemmProblem, tallest: int) -> set[int]:
    """Each height is more code to compile, so a problem gets only those it is likely to use."""
    tallest = min(_tile_rows(problem), tallest)
    if problem.is_ragged:
        return {1, min(2, tallest), min(4, tallest), tallest}
    return set(range(max(tallest - 3, 1), tallest + 1))
