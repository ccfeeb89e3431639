"""What the tiled gemm, the gemv and the dot share; the C side is gemm_sums.h."""

from collections.abc import Callable, Mapping

import attrs

from ...._codegen import accessors
from ...._codegen.kernel import Grid, Launch
from ...._codegen.problem import GemmProblem
from ...._codegen.source import Source
from ...._codegen.view import View
from ...._core.device_facts import DeviceFacts
from ...._core.dtypes import DType
from ...._core.extents import RUNTIME, ceil_div, round_up
from ...._core.memory_desc import MemoryDesc, with_axes

RUN = 8
"""Elements that one access reads."""

_TYPICAL_EXTENT = 2048
_ADDING_THREADS = 128
_NEUTRAL_VALUES = {"zero_points": 0, "scales": 1, "super_scales": 1, "mins": 0, "super_mins": 1}


def typical(extent: int) -> int:
    """An N or K to choose tiles by."""
    return _TYPICAL_EXTENT if extent == RUNTIME else extent


def typical_batch(problem: GemmProblem) -> int:
    return 8 if problem.batch == RUNTIME else problem.batch


def power_of_two_above(value: int) -> int:
    return 1 << (value - 1).bit_length()


def sum_type(problem: GemmProblem) -> DType:
    if not problem.sums_integers:
        return _real_type(problem)
    return DType.s64 if DType.s32 in (problem.src.dtype, problem.weights.dtype) else DType.s32


def total_type(problem: GemmProblem) -> DType:
    has_scale_groups = problem.k_group("src_scales") or problem.k_group("weights_scales")
    return DType.s64 if problem.sums_integers and not has_scale_groups else _real_type(problem)


def _real_type(problem: GemmProblem) -> DType:
    return DType.f64 if problem.uses_f64 else DType.f32


def _scale_is_late(problem: GemmProblem, operand: str) -> bool:
    """Whether it can wait for the finished sum."""
    has_blocks = operand == "weights" and problem.block_features
    return not (has_blocks or problem.k_group(f"{operand}_scales"))


def is_intel_gpu(facts: DeviceFacts) -> bool:
    """Their work-items have at most 128 registers, of which addresses take many."""
    return facts.kind == "gpu" and "cl_intel_required_subgroup_size" in facts.extensions


def _unrolls(facts: DeviceFacts) -> bool:
    """Unrolling keeps arrays in a GPU's registers. On a CPU it would only slow the build."""
    return facts.kind == "gpu"


def _thread_width(facts: DeviceFacts) -> str:
    """Intel's GPUs with 64-byte registers would run 32 work-items in a thread, and spill.

    They have matrix units but not the split form. On the others the compiler narrows by itself.
    """
    whole, split = (
        f"cl_intel_subgroup_{form}matrix_multiply_accumulate" in facts.extensions
        for form in ("", "split_")
    )
    return "__attribute__((intel_reqd_sub_group_size(16)))" if whole and not split else ""


def k_contiguous_weights(problem: GemmProblem) -> Mapping[str, MemoryDesc]:
    desc = problem.weights.desc
    order = [*range(len(desc.dims) - 2), len(desc.dims) - 1, len(desc.dims) - 2]
    return {"weights": MemoryDesc(desc.dims, desc.dtype, "".join(chr(ord("a") + a) for a in order))}


def lies_along_k(problem: GemmProblem, operand: str) -> bool:
    """Whether the neighbours of an element of src or weights are nearer along K than across."""
    view = problem.views[operand]

    def distance(axis: int) -> float:
        stride = view.axes[axis].digits[-1].stride if view.varies(axis) else RUNTIME
        return float("inf") if stride == RUNTIME else stride

    return distance(-1) <= distance(-2) if operand == "src" else distance(-2) < distance(-1)


def oriented(problem: GemmProblem, name: str, along_k: bool) -> View:
    """View `name` with K as its last axis, or as the one before."""
    view = problem.views[name]
    if along_k == name.startswith("src"):
        return view
    return attrs.evolve(
        view,
        desc=with_axes(view.desc, (*view.axes[:-2], view.axes[-1], view.axes[-2])),
        extents=(*view.extents[:-2], view.extents[-1], view.extents[-2]),
        groups=(*view.groups[:-2], view.groups[-1], view.groups[-2]),
    )


@attrs.frozen
class Split:
    """How K is shared between work-groups."""

    count: Callable[[GemmProblem], int]
    """How many shares a problem should have."""
    granule: int
    """A share is a multiple of this."""

    def length(self, problem: GemmProblem) -> int:
        count = 1 if "offsets" in problem.views else self.count(problem)
        return round_up(ceil_div(typical(problem.k), count), self.granule)

    def shares(self, problem: GemmProblem) -> int:
        return ceil_div(typical(problem.k), self.length(problem))


class GemmSource(Source[GemmProblem]):
    def __init__(self, problem: GemmProblem, facts: DeviceFacts) -> None:
        super().__init__(problem, facts)
        self.define(
            IS_GPU=facts.kind == "gpu",
            UNROLLS=_unrolls(facts),
            THREAD_WIDTH=_thread_width(facts),
            SUM_TYPE=accessors.storage_type(sum_type(problem)),
            TOTAL_TYPE=accessors.storage_type(total_type(problem)),
            K_GROUP=problem.k_common_group or "K",
            SRC_SCALE_IS_LATE=_scale_is_late(problem, "src"),
            WEIGHTS_SCALE_IS_LATE=_scale_is_late(problem, "weights"),
        )

    def operand(self, role: str, name: str, *, along_k: bool, parameters_along_k: bool) -> None:
        """Gives src or weights the accessors of a view `role`, whose j runs along K or across.

        `<role>_zero_points`, `<role>_scales` and the like are the parameters that the loop over K
        must apply. The others are constants that change nothing.
        """
        problem = self._problem
        is_left_out = {
            "zero_points": name == "weights" and "src_reductions" in problem.views,
            "scales": _scale_is_late(problem, name),
        }
        self._alias(role, name, along_k)
        for parameter, neutral in _NEUTRAL_VALUES.items():
            if f"{name}_{parameter}" in problem.views and not is_left_out.get(parameter):
                self._alias(f"{role}_{parameter}", f"{name}_{parameter}", parameters_along_k)
            else:
                self._constant_view(f"{role}_{parameter}", neutral)

    def launches(
        self, entry: str, threads: int, tiles: Callable[[GemmProblem], int], split: Split
    ) -> list[Launch]:
        """Runs `entry`.cl with a work-group for each tile, of all batches, and share of K."""
        path, shares = (
            f"gpu/generic/gemm/{entry.removeprefix('gemm_')}.cl",
            split.shares(self._problem),
        )
        self.define(THREADS=threads, SPLITS_K=shares > 1)
        if shares == 1:
            self.define(SPLIT_LENGTH="K")
            return [self.launch(path, entry, lambda p: ((tiles(p) * threads,), (threads,)))]

        adders = min(power_of_two_above(ceil_div(shares, 8)), threads)
        added = max(1, min(_ADDING_THREADS, threads) // adders)
        self.define(ADDERS=adders, ADDED=added)
        self.value("SPLIT_LENGTH", split.length, per_call=True)
        self.scratch(
            "totals", total_type(self._problem), lambda p: split.shares(p) * p.batch * p.m * p.n
        )

        def grid(p: GemmProblem) -> Grid:
            return (tiles(p) * split.shares(p) * threads,), (threads,)

        def adding_grid(p: GemmProblem) -> Grid:
            return (round_up(p.batch * p.m * p.n, added) * adders,), (added * adders,)

        return [self.launch(path, entry, grid), self.launch(path, "add_splits", adding_grid)]

    def _alias(self, role: str, name: str, along_k: bool) -> None:
        view = oriented(self._problem, name, along_k)
        indices = "i, j" if along_k == name.startswith("src") else "j, i"
        self.code(
            f"#define {role}_offset(b, i, j) {name}_offset(b, {indices})\n"
            + accessors.element_macros(role, view)
            + accessors.vector_macros(role, view, use_alignment=self._facts.kind == "gpu")
        )

    def _constant_view(self, role: str, value: int) -> None:
        self.code(
            f"#define HAS_{role} 0\n"
            f"typedef int8 {role}_t8;\n"
            f"#define {role}_get(offset) {value}\n"
            f"#define {role}_get8(b, i, j) ((int8){value})\n"
            f"#define {role}_number(raw) (raw)\n"
            f"#define {role}_number8(raw) (raw)"
        )
