"""What the XMX gemm multiplies: the operands' types, their parameters, and how each is loaded."""

import enum
import math

from ...._codegen.kernel import require
from ...._codegen.problem import GemmProblem
from ...._codegen.view import View
from ...._core.dtypes import DType
from ...._core.extents import RUNTIME, is_multiple
from ...._core.memory_desc import MemoryDesc, layout_of
from ...._core.tags import AXIS_LETTERS
from ..xmx import FRAGMENT_BITS, HALF_TYPES, holds_exactly
from .tile import Scaling

PADDED_K = 64
"""Packed operands have zeros up to a multiple of this, which every step along K divides."""

_ROWS_LOADED_SINGLY = 16
"""A load for each row of src costs more than a copy beyond this."""
_NARROWEST_SURFACE, _LARGEST_SURFACE = 128, 2**24


class Load(enum.IntEnum):
    """How an operand reaches the registers; see xmx_loader.h."""

    PACKED = enum.auto()
    COPIED = enum.auto()
    K_RUNS = enum.auto()
    K_RUNS_2D = enum.auto()
    N_RUNS_2D = enum.auto()


def operand_types(problem: GemmProblem) -> tuple[DType, DType]:
    """Those of A and B. They are meaningless for a problem that `check_operands` refuses."""
    src, weights = problem.src.dtype, problem.weights.dtype
    if problem.sums_integers:
        return (src if src.bits == 8 else DType.s8), (weights if weights.bits == 8 else DType.s8)
    half = next((dtype for dtype in (src, weights) if dtype in HALF_TYPES), DType.f16)
    return half, half


def fragment_k(problem: GemmProblem) -> int:
    return FRAGMENT_BITS // operand_types(problem)[0].bits


def check_operands(problem: GemmProblem) -> None:
    require(not problem.uses_f64, "a tensor is f64")
    half = operand_types(problem)[0]
    for name in ("src", "weights"):
        dtype = problem.views[name].dtype
        require(holds_exactly(half, dtype), f"{name} is {dtype}, which {half} cannot hold")
    group, depth = problem.k_common_group, fragment_k(problem)
    require(group % depth == 0, f"groups of {group} along K are not a multiple of {depth}")
    if problem.sums_integers:
        require(not problem.may_overflow_s32, f"K={problem.k} could overflow s32")
        return
    require("src_zero_points" not in problem.views, "src has zero points, and the sums are floats")
    require(
        subtracts_exactly(problem) or _may_round_weights(problem),
        f"{half} cannot hold {problem.weights.dtype} weights less their zero points",
    )


def subtracts_exactly(problem: GemmProblem) -> bool:
    """Whether B's type holds each weight less its zero point."""
    zero_points = problem.views.get("weights_zero_points")
    if zero_points is None:
        return True
    types = (problem.weights.dtype, zero_points.dtype)
    if not all(dtype.is_integer and dtype.bits <= 8 for dtype in types):
        return False
    (low, high), (zero_low, zero_high) = map(_range_of, types)
    limit = {DType.f16: 2048, DType.bf16: 256}.get(operand_types(problem)[1], 127)
    return max(high - zero_low, zero_high - low) <= limit


def folds_zero_points(problem: GemmProblem) -> bool:
    """Whether the decoder subtracts the weights' zero points. Otherwise the sums are corrected."""
    if "weights_zero_points" not in problem.views:
        return False
    needs_codes = "src_zero_points" in problem.views or "src_reductions" in problem.views
    return not problem.sums_integers or (subtracts_exactly(problem) and not needs_codes)


def sums_rows(problem: GemmProblem) -> bool:
    """Whether the correction for the weights' zero points has to add up the rows of src."""
    is_corrected = "weights_zero_points" in problem.views and not folds_zero_points(problem)
    return is_corrected and "src_reductions" not in problem.views


def weights_scaling(problem: GemmProblem) -> Scaling:
    """Scaling a group's sums is exact and, for few rows, cheaper. It doubles their registers."""
    if not problem.k_group("weights_scales"):
        return Scaling.AT_END
    if problem.rows > 8 and _may_round_weights(problem) and not problem.k_group("src_scales"):
        return Scaling.PER_WEIGHT
    return Scaling.PER_K_GROUP


def scales_groups(problem: GemmProblem) -> bool:
    return weights_scaling(problem) == Scaling.PER_K_GROUP or bool(problem.k_group("src_scales"))


def decodes_weights(problem: GemmProblem) -> bool:
    return (
        problem.weights.dtype != operand_types(problem)[1]
        or folds_zero_points(problem)
        or weights_scaling(problem) == Scaling.PER_WEIGHT
    )


def step_of(problem: GemmProblem, depth: int) -> int:
    """The k of one pass of the main loop: up to `depth` fragments, within one group."""
    return math.gcd(depth * fragment_k(problem), PADDED_K, problem.k_common_group)


def packed_weights(problem: GemmProblem, lanes: int) -> MemoryDesc:
    """Panels of `lanes` columns, in rows of one word for each column.

    A word of narrow codes fills several registers. Its codes are interleaved, so that one shift
    and one mask give each register's.
    """
    weights, operand_bits = problem.weights, operand_types(problem)[1].bits
    *batch, k, n = tuple(AXIS_LETTERS[: len(weights.extents)])
    fields, registers = 32 // operand_bits, operand_bits // weights.dtype.bits
    per_word = fields * registers
    word = f"{fields}{k}@1.{registers}{k}@{fields}"
    blocks = f"{PADDED_K // per_word}{k}@{per_word}.{lanes}{n}{word}"
    return MemoryDesc(
        weights.desc.dims, weights.dtype, f"{''.join(batch)}{n.upper()}{k.upper()}{blocks}"
    )


def src_load(problem: GemmProblem, step: int, uses_2d: bool) -> Load:
    src = problem.src
    if src.dtype != operand_types(problem)[0]:
        return Load.COPIED
    if uses_2d and problem.rows > 4 and _is_surface(src, -1):
        return Load.K_RUNS_2D
    is_direct = problem.rows <= _ROWS_LOADED_SINGLY and _has_runs(src, -1, step)
    return Load.K_RUNS if is_direct else Load.COPIED


def weights_load(problem: GemmProblem, step: int, lanes: int, uses_2d: bool) -> Load:
    weights = problem.weights
    if _is_packed(problem, lanes):
        return Load.PACKED
    if uses_2d and step * weights.dtype.bits >= FRAGMENT_BITS:
        if _is_surface(weights, -2):
            return Load.K_RUNS_2D
        if (
            weights.dtype.bits >= 8
            and _is_surface(weights, -1)
            and 0 < problem.k <= _LARGEST_SURFACE
        ):
            return Load.N_RUNS_2D
    return Load.K_RUNS if _has_runs(weights, -2, step) else Load.COPIED


def pitch_of(view: View, axis: int) -> int:
    """The bytes from one run along `axis` to the next; not positive if that is not one number."""
    return (view.stride(-3 - axis) or 0) * view.dtype.bits // 8


def _range_of(dtype: DType) -> tuple[int, int]:
    low = -(1 << (dtype.bits - 1)) if dtype.startswith("s") else 0
    return low, low + (1 << dtype.bits) - 1


def _may_round_weights(problem: GemmProblem) -> bool:
    return problem.src.dtype in HALF_TYPES and "weights_scales" in problem.views


def _is_packed(problem: GemmProblem, lanes: int) -> bool:
    weights = problem.weights
    if layout_of(weights.desc).is_runtime or not weights.aligned:
        return False
    wanted = layout_of(packed_weights(problem, lanes)).axes
    return all(
        (mine.digits, mine.padded) == (theirs.digits, theirs.padded)
        for mine, theirs in zip(weights.axes[-2:], wanted[-2:], strict=True)
    ) and all(digit.stride % 8 == 0 for axis in weights.axes[:-2] for digit in axis.digits)


def _has_runs(view: View, axis: int, length: int) -> bool:
    """Whether `axis` is made of whole runs of `length` elements, which start on 4 bytes."""
    return (
        is_multiple(view.extents[axis], length)
        and view.is_contiguous(axis, length)
        and view.is_aligned(axis, 32 // view.dtype.bits)
    )


def _is_surface(view: View, axis: int) -> bool:
    """Whether block_2d.h can read the view, with its rows along `axis`, in every call."""
    extent, pitch = view.extents[axis], pitch_of(view, axis)
    return (
        extent != RUNTIME
        and view.stride(axis) == 1
        and _has_runs(view, axis, 32 // view.dtype.bits)
        and _NARROWEST_SURFACE <= extent * view.dtype.bits // 8 <= pitch <= _LARGEST_SURFACE
        and pitch % 16 == 0
    )
