"""The problems that reduce some axes of src: reductions and group norm."""

import abc
from collections.abc import Mapping
from typing import ClassVar, Self

import attrs

from ...._codegen.epilogue import real_literal
from ...._codegen.problem import MAX_INDEX, Problem
from ...._codegen.view import View
from ...._core.extents import Dims, ceil_div, product

_COMBINATIONS = {"max": "-INFINITY", "min": "INFINITY", "mul": "1"}
"""Each with its identity. All other algorithms add."""
NORMS = ("norm_lp_max", "norm_lp_sum", "norm_lp_power_p_max", "norm_lp_power_p_sum")
ALGS = (*_COMBINATIONS, "sum", "mean", *NORMS)


@attrs.frozen(cache_hash=True, kw_only=True)
class ReducingProblem(Problem):
    """The first `kept` axes of src are kept, and so is the last, unless `along_rows`.

    The others are reduced. The names are those of tiles.h.
    """

    file: ClassVar[str]
    parts: ClassVar[int] = 1
    kept: int
    along_rows: bool

    @abc.abstractmethod
    def constants(self) -> dict[str, str]: ...

    @property
    def src(self) -> View:
        return self.views["src"]

    @property
    def outputs(self) -> int:
        return product(self.src.extents[: self.kept])

    @property
    def rows(self) -> int:
        return product(self.src.extents[self.kept : -1])

    @property
    def columns(self) -> int:
        return self.src.extents[-1]

    @property
    def chunks(self) -> int:
        return ceil_div(self.columns, 8)

    @property
    def steps(self) -> int:
        return product((self.rows, self.chunks)) if self.along_rows else self.rows

    @property
    def results(self) -> int:
        return product((self.outputs, 1 if self.along_rows else self.columns))

    @property
    def results_per_join(self) -> int:
        return 1

    @property
    def is_huge(self) -> bool:
        return super().is_huge or max(self.steps, product((self.outputs, self.rows))) > MAX_INDEX

    def mergeable_axes(self) -> Dims:
        axes = range(len(self.src.extents) - (1 if self.along_rows else 2))
        return tuple(axis for axis in axes if axis != self.kept - 1)

    def merged(self, axis: int, views: Mapping[str, View]) -> Self:
        return attrs.evolve(self.with_views(views), kept=self.kept - (axis < self.kept))


@attrs.frozen(cache_hash=True, kw_only=True)
class ReductionProblem(ReducingProblem):
    """dst has an extent of 1 along each reduced axis."""

    kind = "reduction"
    file = "gpu/generic/reduction/reduction.cl"
    alg: str
    p: float = 1.0
    epsilon: float = 0.0

    def fixed_axes(self, name: str) -> Dims | None:
        return () if self.along_rows else (-1,)

    def constants(self) -> dict[str, str]:
        term, finish = "x", "x /= (real)TERMS;" if self.alg == "mean" else ""
        if self.alg in NORMS:
            p, epsilon = real_literal(self.p), real_literal(self.epsilon)
            term = {1.0: "fabs(x)", 2.0: "x * x"}.get(self.p, f"pow(fabs(x), (T){p})")
            root = {1.0: "x", 2.0: "sqrt(x)"}.get(self.p, f"pow(x, (T)(1 / {p}))")
            finish = f"x += {epsilon};"
            if self.alg.endswith("max"):
                finish = f"x = binary_max(x, (T){epsilon});"
            finish += "" if "power" in self.alg else f" x = {root};"
        return {
            "TERM(x)": term,
            "COMBINE": f"binary_{self.alg if self.alg in _COMBINATIONS else 'add'}",
            "IDENTITY": f"((real){_COMBINATIONS.get(self.alg, 0)})",
            "FINISH": finish,
        }


@attrs.frozen(cache_hash=True, kw_only=True)
class GroupNormProblem(ReducingProblem):
    """The axes are [N, C, space...] if `along_rows`, and else [N, space..., C].

    With views `mean` and `variance`, it takes those and computes none.
    """

    kind = "group_norm"
    file = "gpu/generic/reduction/group_norm.cl"
    parts = 2
    group_channels: int
    epsilon: float

    def constants(self) -> dict[str, str]:
        return {"SET_CHANNELS": str(self.group_channels), "EPSILON": real_literal(self.epsilon)}

    @property
    def results_per_join(self) -> int:
        return self.group_channels

    def mergeable_axes(self) -> Dims:
        return tuple(axis for axis in super().mergeable_axes() if axis >= self.kept)
