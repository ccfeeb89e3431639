"""The one gemm that matmul, fully connected layers and the BLAS calls hold nested."""

import functools
from collections.abc import Mapping

import attrs

from .. import cpu
from .._codegen.kernel import Kernel
from .._codegen.problem import GemmProblem, Problem
from .._codegen.view import View
from .._core.errors import InvalidArguments
from .._core.extents import RUNTIME, format_dims
from .._core.frozen_map import FrozenMap
from .._runtime.engine import Engine
from ..attrs.attr import Attr
from ..attrs.post_ops import glu_of
from ..gpu import intel, nvidia
from ..gpu.generic.gemm.gemv import Dot, Gemv
from ..gpu.generic.gemm.ref import GemmRef
from ..gpu.generic.gemm.tiled import GemmTiled
from .base.descriptor import Descriptor, Work
from .base.side_views import Descs, dst_mode

GEMM: tuple[Kernel[GemmProblem], ...] = (
    *nvidia.GEMM,
    *cpu.GEMM,
    *intel.GEMM,
    Dot(),
    Gemv(),
    GemmTiled(),
    GemmRef(),
)
"""The kernels, best first."""


def gemm_work(views: Mapping[str, View], attr: Attr) -> Work:
    """`views` are named and shaped as GemmProblem says."""
    problem = GemmProblem(
        views=FrozenMap(views),
        post_ops=attr.post_ops,
        dst_mode=dst_mode(attr),
        fpmath=attr.fpmath,
        accumulation=attr.accumulation,
    )
    if "src_reductions" in views:
        _check_reductions(problem)
    return [(GEMM, problem)]


def dst_columns(columns: int, attr: Attr) -> int:
    """How many dst has, if the weights have `columns`."""
    if columns == RUNTIME or not glu_of(attr.post_ops):
        return columns
    if columns % 2:
        raise InvalidArguments(f"a Glu takes pairs of outputs, but the weights have {columns}")
    return columns // 2


def _check_reductions(problem: GemmProblem) -> None:
    reductions, src = problem.views["src_reductions"], problem.src
    if not problem.sums_integers or "weights_zero_points" not in problem.views:
        raise InvalidArguments(
            "precomputed_reductions need integer src and weights, and integer weights zero points"
            + "".join(f", without {feature}" for feature in sorted(problem.block_features))
        )
    if reductions.desc.dims[:-1] != src.desc.dims[:-1]:
        raise InvalidArguments(
            f"src_reductions has dims {reductions.desc.dims}: it needs a value for each row of src "
            f"{src.desc.dims}, so its mask must be full"
        )
    group = problem.k_group("src_reductions")
    if problem.k_common_group != group:
        raise InvalidArguments(
            f"src_reductions has groups of {group or problem.k!r} along K, which must divide every "
            f"other group along K; they have only {problem.k_common_group} in common"
        )


class GemmHolder(Descriptor):
    """A descriptor whose first problem is a gemm."""

    @functools.cached_property
    def nested(self) -> "GemmDesc":
        """The descriptor of the nested gemm, after the fold."""
        lowering = self._state.lowerings[0]
        return GemmDesc(self.engine, lowering.folded, self.attr, lowering.policy.impl)

    def _log_creation(self, outcome: str, milliseconds: float, stage: str = "create") -> None:
        self.nested._log_creation(outcome, milliseconds, "create_nested")
        super()._log_creation(outcome, milliseconds, stage)


class GemmDesc(Descriptor):
    _kind = "gemm"

    def __init__(self, engine: Engine, problem: Problem, attr: Attr, impl: str | None) -> None:
        # Its arguments are named as the gemm sees them, whatever its holder calls them.
        dst = problem.dst.argument
        self._problem = problem.with_views(
            {
                name: attrs.evolve(view, argument="dst" if view.argument == dst else name)
                for name, view in problem.views.items()
            }
        )
        main = ("src", "weights", "bias", "dst")
        descs = {name: problem.views[name].desc for name in main if name in problem.views}
        super().__init__(engine, descs, attr, impl, self._problem)

    def _views(self, descs: Descs) -> dict[str, View]:
        if descs is not self._given:
            raise InvalidArguments("a nested gemm with RUNTIME values runs only through its holder")
        return dict(self._problem.views)

    def _work(self, views: Mapping[str, View]) -> Work:
        return [(GEMM, self._problem)]

    def _problem_text(self, descs: Descs) -> tuple[str, str]:
        return gemm_text(self.args, descs)

    def _log_dispatch(self) -> None:
        """Its holder has logged the same refusals."""


def gemm_text(described: Descs, actual: Descs) -> tuple[str, str]:
    masks = [
        sum(1 << axis for axis, extent in enumerate(described[name].dims) if extent == RUNTIME)
        for name in ("src", "weights")
    ]
    auxiliary = f"runtime_dims_masks:{masks[0]}:{masks[1]}" if any(masks) else ""
    return auxiliary, f"{format_dims(actual['src'].dims)}:{format_dims(actual['weights'].dims)}"
