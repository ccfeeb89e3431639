"""The gemv, for a few rows or a few columns of dst, and the dot, its case of one of each."""

import math
from collections.abc import Mapping

import attrs

from ...._codegen.kernel import MAX_GROUPS, Kernel, Launch, require
from ...._codegen.problem import BLOCK_FEATURES, RAGGED, GemmProblem
from ...._core.device_facts import DeviceFacts
from ...._core.dtypes import DType
from ...._core.extents import RUNTIME, ceil_div, is_multiple
from ...._core.memory_desc import VECTOR_BITS, MemoryDesc
from . import gemm_sums
from .gemm_sums import RUN, GemmSource, Split, power_of_two_above, typical, typical_batch

MOST_ROWS = 8
_MOST_THREADS = 256
_LONGEST_SPAN = 2**20
_SHORT_K = 2048


@attrs.frozen(kw_only=True)
class Shape:
    """A work-group's part of the problem; gemv.cl has the diagram."""

    swapped: bool
    along_k: bool
    rows: int
    columns: int
    runs: int
    span: int
    column_lanes: int
    k_lanes: int
    near_lanes: int
    groups_wanted: int
    """With fewer work-groups than this, they share K."""

    @property
    def threads(self) -> int:
        return self.column_lanes * self.k_lanes

    @property
    def results(self) -> int:
        return self.rows * self.columns * self.column_lanes

    def local_bytes(self, problem: GemmProblem) -> int:
        return self.k_lanes * (self.results + 1) * gemm_sums.total_type(problem).bits // 8

    def tiles(self, problem: GemmProblem) -> int:
        rows, columns = _rows_and_columns(problem, self.swapped)
        return ceil_div(rows, self.rows) * ceil_div(columns, self.columns * self.column_lanes)


class Gemv(Kernel[GemmProblem]):
    name = "generic:gemm:gemv"
    features = BLOCK_FEATURES | {RAGGED}

    def layouts(self, problem: GemmProblem, facts: DeviceFacts) -> Mapping[str, MemoryDesc]:
        return gemm_sums.k_contiguous_weights(problem)

    def check(self, problem: GemmProblem, facts: DeviceFacts) -> None:
        shape = self.shape(problem, facts)
        needed = shape.local_bytes(problem)
        require(
            needed <= facts.local_memory,
            f"it needs {needed} bytes of local memory, and the device has {facts.local_memory}",
        )
        require(shape.span <= _LONGEST_SPAN, f"groups of {shape.span} along K are too long")

    def drawback(self, problem: GemmProblem, facts: DeviceFacts) -> str | None:
        if problem.rows > MOST_ROWS and (problem.is_ragged or typical(problem.n) > MOST_ROWS):
            return f"M = {problem.rows} and N = {problem.n!r} are both above {MOST_ROWS}"
        return None

    def shape(self, problem: GemmProblem, facts: DeviceFacts) -> Shape:
        return _fitted(_gemv_shape(problem, facts), problem, facts)

    def launches(self, problem: GemmProblem, facts: DeviceFacts) -> list[Launch]:
        shape = self.shape(problem, facts)
        vec, mat = ("weights", "src") if shape.swapped else ("src", "weights")
        zeros = problem.views.get(f"{mat}_zero_points")
        source = GemmSource(problem, facts)
        source.operand("vec", vec, along_k=True, parameters_along_k=True)
        source.operand("mat", mat, along_k=shape.along_k, parameters_along_k=False)
        source.define(
            SWAPPED=shape.swapped,
            ALONG_K=shape.along_k,
            ROWS=shape.rows,
            COLUMNS=shape.columns,
            RUNS=shape.runs,
            SPAN=shape.span,
            COLUMN_LANES=shape.column_lanes,
            NEAR_LANES=shape.near_lanes,
            GATHERERS=max(1, min(shape.threads // shape.results, shape.k_lanes // 8, 16)),
            EVEN_SPANS=is_multiple(problem.k, shape.span),
            EVEN_COLUMNS=is_multiple(RUNTIME if shape.swapped else problem.n, shape.columns),
            NIBBLE_WORDS=_nibble_words(problem, facts, mat, shape),
            ZEROS_ARE_SMALL=zeros is None or (zeros.dtype.is_integer and zeros.dtype.bits <= 8),
        )
        turn = shape.k_lanes * shape.span

        def shares(p: GemmProblem) -> int:
            wanted = shape.groups_wanted // (typical_batch(p) * shape.tiles(p))
            return max(1, min(wanted, typical(p.k) // (2 * turn)))

        def tiles(p: GemmProblem) -> int:
            if shape.swapped:
                return p.batch * shape.tiles(p)
            return p.row_tiles(shape.rows) * ceil_div(p.n, shape.columns * shape.column_lanes)

        return source.launches("gemv", shape.threads, tiles, Split(shares, turn))


class Dot(Gemv):
    """Whole work-groups, and several of them if K is long, work on each element of dst."""

    name = "generic:gemm:dot"
    is_tuner_rival = False

    def check(self, problem: GemmProblem, facts: DeviceFacts) -> None:
        count = typical_batch(problem) * problem.rows * typical(problem.n)
        require(count <= MAX_GROUPS, f"dst has {count} elements, too many for a work-group each")
        super().check(problem, facts)

    def drawback(self, problem: GemmProblem, facts: DeviceFacts) -> str | None:
        if (problem.rows, problem.n) != (1, 1):
            return f"M = {problem.rows} and N = {problem.n!r} are not both 1"
        return None

    def shape(self, problem: GemmProblem, facts: DeviceFacts) -> Shape:
        span = _span(problem, RUN)
        k = 2**20 if problem.k == RUNTIME else problem.k
        lanes = min(power_of_two_above(ceil_div(k, span)), _MOST_THREADS)
        shape = Shape(
            swapped=False,
            along_k=True,
            rows=1,
            columns=1,
            runs=1,
            span=span,
            column_lanes=1,
            k_lanes=lanes,
            near_lanes=1,
            groups_wanted=8 * facts.compute_units,
        )
        return _fitted(shape, problem, facts)


def _rows_and_columns(problem: GemmProblem, swapped: bool) -> tuple[int, int]:
    """How many vectors there are, and how many columns the matrix has."""
    n = typical(problem.n)
    return (n, problem.rows) if swapped else (problem.rows, n)


def _span(problem: GemmProblem, wanted: int) -> int:
    k_group = problem.k_common_group
    # A precomputed reduction cancels against its whole group, which must be summed exactly.
    if k_group and (k_group % RUN or "src_reductions" in problem.views):
        return k_group
    return math.gcd(k_group, wanted)


def _gemv_shape(problem: GemmProblem, facts: DeviceFacts) -> Shape:
    swapped = typical(problem.n) < problem.rows and not problem.is_ragged
    mat = "src" if swapped else "weights"
    all_rows, all_columns = _rows_and_columns(problem, swapped)
    bits, k = problem.views[mat].dtype.bits, typical(problem.k)
    along_k = all_columns < RUN or gemm_sums.lies_along_k(problem, mat)
    most_rows = MOST_ROWS * 32 // gemm_sums.total_type(problem).bits
    if gemm_sums.is_intel_gpu(facts):
        most_rows //= 2 if along_k else 4
    rows = min(power_of_two_above(all_rows), most_rows)
    sheets = typical_batch(problem) * ceil_div(all_rows, rows)
    # One vector and whole loads leave registers for more of the matrix at a time.
    is_lean = (
        rows == 1
        and gemm_sums.oriented(problem, mat, along_k).is_aligned(-1, RUN)
        and not gemm_sums.is_intel_gpu(facts)
    )
    if along_k:
        span = _span(problem, max(RUN, VECTOR_BITS // bits))
        runs = max(1, math.gcd(span, VECTOR_BITS // bits) // RUN)
        columns = min(max(2, 32 // bits) if is_lean else 4, power_of_two_above(all_columns))
        k_lanes = min(128 if is_lean else 32, power_of_two_above(ceil_div(k, span)))
        column_lanes = min(128 // k_lanes, power_of_two_above(ceil_div(all_columns, columns)))
        near_lanes = min(32 if is_lean else 8, k_lanes)
        groups_per_unit = 2
    else:
        span = _span(problem, 32 if bits <= 8 else RUN)
        runs = max(1, math.gcd(span, 32 if is_lean and bits < 8 else 16) // RUN)
        columns, near_lanes = RUN, 1
        column_lanes = min(8, power_of_two_above(ceil_div(all_columns, RUN)))
        # Narrow tiles fill the device with no second launch, but read short runs of each row.
        while (
            k <= _SHORT_K
            and column_lanes * min(bits, 32) > 32
            and sheets * ceil_div(all_columns, column_lanes * RUN) < facts.compute_units
        ):
            column_lanes //= 2
        k_lanes = min(_MOST_THREADS // column_lanes, power_of_two_above(ceil_div(k, span)))
        groups_per_unit = 8 if bits < 8 else 4
    return Shape(
        swapped=swapped,
        along_k=along_k,
        rows=rows,
        columns=columns,
        runs=runs,
        span=span,
        column_lanes=column_lanes,
        k_lanes=k_lanes,
        near_lanes=near_lanes,
        groups_wanted=facts.compute_units * groups_per_unit,
    )


def _fitted(shape: Shape, problem: GemmProblem, facts: DeviceFacts) -> Shape:
    """Halves the work-group until the device can hold it."""
    while shape.threads > 1 and (
        shape.threads > facts.max_work_group or shape.local_bytes(problem) > facts.local_memory
    ):
        if shape.k_lanes > 1:
            lanes = shape.k_lanes // 2
            shape = attrs.evolve(shape, k_lanes=lanes, near_lanes=min(shape.near_lanes, lanes))
        else:
            shape = attrs.evolve(shape, column_lanes=shape.column_lanes // 2)
    return shape


def _nibble_words(problem: GemmProblem, facts: DeviceFacts, mat: str, shape: Shape) -> int:
    view = gemm_sums.oriented(problem, mat, shape.along_k)
    if (
        facts.kind != "gpu"
        or view.dtype not in (DType.u4, DType.s4)
        or gemm_sums.sum_type(problem) != DType.f32
        or not view.is_aligned(-1, RUN)
    ):
        return 0
    is_wide = shape.along_k and shape.runs == 4 and view.is_aligned(-1, 4 * RUN)
    return 4 if is_wide else 1
