"""What the Intel gemms share: the packed layout, the problems they take, and tile.h."""

import enum
import math
from collections.abc import Mapping

from ...._codegen.kernel import Grid, Kernel, require
from ...._codegen.problem import RAGGED, GemmProblem
from ...._codegen.source import Source
from ...._codegen.view import View
from ...._core.device_facts import DeviceFacts
from ...._core.dtypes import DType
from ...._core.extents import RUNTIME, ceil_div, is_multiple
from ...._core.memory_desc import MemoryDesc
from ...._core.tags import AXIS_LETTERS, Block
from ..subgroups import LANES, require_subgroups

PANEL = 2 * LANES
"""The columns of one sub-group's tile."""


class Scaling(enum.IntEnum):
    """When the weights' scale is applied."""

    AT_END = enum.auto()
    PER_K_GROUP = enum.auto()
    PER_WEIGHT = enum.auto()


class IntelGemm(Kernel[GemmProblem]):
    features = frozenset((RAGGED,))

    def layouts(self, problem: GemmProblem, facts: DeviceFacts) -> Mapping[str, MemoryDesc]:
        """Panels of word rows. Every Intel gemm reads them, so one copy serves any M."""
        weights = problem.weights
        dims, per_word = weights.desc.dims, 32 // weights.dtype.bits
        if RUNTIME in dims or dims[-1] < LANES or not per_word:
            return {}
        *batch, k, n = tuple(AXIS_LETTERS[: len(dims)])
        tag = f"{''.join(batch)}{n.upper()}{k.upper()}{PANEL}{n}{per_word}{k}"
        return {"weights": MemoryDesc(dims, weights.dtype, tag)}

    def check(self, problem: GemmProblem, facts: DeviceFacts) -> None:
        require_subgroups(facts)
        require(not problem.uses_f64, "a tensor is f64")
        require("src_reductions" not in problem.views, "src has precomputed reductions")
        for name in ("src", "weights"):
            require(problem.views[name].dtype != DType.s32, f"{name} is s32")
        require(not problem.may_overflow_s32, f"K={problem.k} could overflow s32")

    def drawback(self, problem: GemmProblem, facts: DeviceFacts) -> str | None:
        if facts.kind != "gpu":
            return f"its tiles are sized for a GPU, and the device is of kind {facts.kind!r}"
        if not _is_packed(problem.weights):
            return f"weights {problem.weights.desc} are not packed for block reads; ask for 'any'"
        return None


def scale_k_group(problem: GemmProblem) -> int:
    """The runs of K whose sums share a scale; 0 for all of K. Floating src is scaled on loading."""
    src_group = problem.k_group("src_scales") if problem.sums_integers else 0
    return math.gcd(src_group, problem.k_group("weights_scales"))


def parameter_k_group(problem: GemmProblem) -> int:
    """Those runs, cut further wherever the weights' zero point changes."""
    return math.gcd(scale_k_group(problem), problem.k_group("weights_zero_points"))


def tile_source(
    problem: GemmProblem, facts: DeviceFacts, rows: int, scaling: Scaling, step: int
) -> Source[GemmProblem]:
    """`step` is the run of K for which the kernel would load the weights' parameters once."""
    source = Source(problem, facts)
    source.define(
        **{mode.name: mode.value for mode in Scaling},
        SCALING=scaling.name,
        ROWS=rows,
        SRC_BLOCKS=reads_src_blocks(problem),
        PACKED=_is_packed(problem.weights),
        FINE_GROUPS=parameter_k_group(problem) % step != 0,
    )
    return source


def tile_grid(problem: GemmProblem, rows: int, subgroups: int) -> Grid:
    """A work-group for each `rows` rows of a panel. Neighbours share a panel, for the cache."""
    size = subgroups * LANES
    down, sheets = ceil_div(problem.m, rows), problem.batch
    if problem.is_ragged:
        down, sheets = 1, problem.row_tiles(rows)
    return (down * size, ceil_div(problem.n, PANEL), sheets), (size, 1, 1)


def reads_src_blocks(problem: GemmProblem) -> bool:
    src = problem.src
    bits = src.dtype.bits
    return bits >= 8 and src.is_contiguous(-1, LANES) and src.is_aligned(-1, 32 // bits)


def _is_packed(weights: View) -> bool:
    k, n = weights.axes[-2:]
    per_word = 32 // weights.dtype.bits
    return (
        weights.aligned
        and n.blocks == (Block(PANEL, per_word),)
        and k.blocks == ((Block(per_word, 1),) if per_word > 1 else ())
        and is_multiple(n.padded, PANEL)
        and is_multiple(k.padded, per_word)
    )
