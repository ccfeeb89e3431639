"""Grouped matmul: runs of src's rows, each times a matrix of its own."""

from collections.abc import Mapping
from typing import Any

import attrs

from .._codegen.view import View
from .._core.axes import UNIT
from .._core.dtypes import DType
from .._core.errors import InvalidArguments, Unimplemented
from .._core.extents import RUNTIME
from .._core.memory_desc import MemoryDesc, layout_of, with_axes
from .._runtime.engine import Engine
from ..attrs.attr import Attr
from ..attrs.post_ops import Binary, Select
from .base.descriptor import Descriptor, Work
from .base.side_views import Descs, broadcast_view, dst_mode, side_views
from .gemm import dst_columns, gemm_text, gemm_work


class GroupedMatmulDesc(Descriptor):
    """`dst[rows of g] = src[rows of g] x weights[g] + bias[g]`, as in a mixture of experts.

    src is [M, K], weights [G, K, N], dst [M, N] and bias [G, N]. The argument `offsets`, s32 [G],
    holds the end of each group's rows, and is read only on the device. Rows past the last end are
    left alone. A post-op's operand is [M or 1, N or 1], or else [G, 1, N or 1] for each group.

    With weights [K, N] and dst [G, M, N], as for the weights' gradient, `offsets` divides K:
    `dst[g] = src[:, part g] x weights[part g]`. That form takes no bias, quantization or Glu.
    """

    _kind = "grouped_matmul"

    def __init__(
        self,
        engine: Engine,
        src: MemoryDesc,
        weights: MemoryDesc,
        dst: MemoryDesc,
        bias: MemoryDesc | None = None,
        attr: Attr | None = None,
        *,
        impl: str | None = None,
    ) -> None:
        descs = {"src": src, "weights": weights, "bias": bias, "dst": dst}
        super().__init__(engine, descs, attr, impl)

    def _views(self, descs: Descs) -> dict[str, View]:
        src, weights, dst, attr = descs["src"], descs["weights"], descs["dst"], self.attr
        _check(src, weights, dst, attr)
        groups, columns = self._groups, weights.dims[-1]
        views = {name: View.of(name, descs[name]) for name in ("src", "weights")}
        if bias := descs.get("bias"):
            if self._divides_k:
                raise InvalidArguments("groups along K take no bias")
            if bias.dims != (groups, columns):
                raise InvalidArguments(f"bias has dims {bias.dims}, not {(groups, columns)}")
            views["bias"] = View.of("bias", bias)
        views["dst"] = View.of("dst", dst, written=True)
        views["offsets"] = View.of("offsets", MemoryDesc((groups,), DType.s32))
        if self._divides_k:
            return views | side_views(attr, views, descs, ())
        # `side_views` is shown a single value in place of each operand that goes by the group.
        by_group = {n: d for n, d in _operands(attr).items() if _goes_by_group(d, groups, dst)}
        shown = {**descs, **dict.fromkeys(by_group, MemoryDesc((1, 1), DType.f32))}
        views |= side_views(attr, views, shown, ("src", "weights", "dst"))
        for name, desc in by_group.items():
            extents = (groups, *(dst.dims if len(desc.dims) == 3 else dst.dims[1:]))
            views[name] = broadcast_view(name, descs.get(name, desc), extents)
        return views

    def _work(self, views: Mapping[str, View]) -> Work:
        work = gemm_work(
            {
                name: _with_axis(view, axis, (self._groups, views["src"].extents[0])[axis])
                if (axis := self._missing_axis(name)) is not None
                else view
                for name, view in views.items()
            },
            self.attr,
        )
        changes: dict[str, Any] = {"is_ragged_k": self._divides_k}
        return [(kernels, attrs.evolve(problem, **changes)) for kernels, problem in work]

    @property
    def _divides_k(self) -> bool:
        return len(self._given["weights"].dims) == 2

    @property
    def _groups(self) -> int:
        return self._given["dst" if self._divides_k else "weights"].dims[0]

    def _missing_axis(self, name: str) -> int | None:
        """Which of the gemm's (G, M, columns) the argument lacks."""
        if self._divides_k:
            return 0 if name in ("src", "weights") else None
        operand = _operands(self.attr).get(name)
        if name.startswith(("weights", "offsets")) or (operand and len(operand.dims) == 3):
            return None
        groups, dst = self._groups, self._given["dst"]
        return int(name == "bias" or bool(operand and _goes_by_group(operand, groups, dst)))

    def _argument_desc(self, argument: str, resolved: MemoryDesc) -> MemoryDesc:
        axes = list(layout_of(resolved).axes)
        if (axis := self._missing_axis(argument)) is not None:
            del axes[axis]
        return with_axes(resolved, axes)

    def _problem_text(self, descs: Descs) -> tuple[str, str]:
        masks, shape = gemm_text(self.args, descs)
        words = [f"groups:{self._groups}", masks]
        # A mask alone does not tell [G, 1] from [M, 1].
        operands = {} if self._divides_k else _operands(self.attr)
        by_group = [name.split("_")[2] for name in operands if self._missing_axis(name) != 0]
        words += [f"by_group:{'+'.join(by_group)}"] * bool(by_group)
        return " ".join(filter(None, words)), shape


def _check(src: MemoryDesc, weights: MemoryDesc, dst: MemoryDesc, attr: Attr) -> None:
    shapes = f"src {src.dims}, weights {weights.dims}, dst {dst.dims}"
    if (len(src.dims), len(weights.dims), len(dst.dims)) not in ((2, 3, 2), (2, 2, 3)):
        raise InvalidArguments(
            f"{shapes}: they must be [M, K], [G, K, N] and [M, N], or, for groups along K, "
            "[M, K], [K, N] and [G, M, N]"
        )
    depth, columns = weights.dims[-2:]
    if RUNTIME in (*weights.dims[:-2], *dst.dims[:-2]):
        raise Unimplemented(f"{shapes}: the number of groups cannot be RUNTIME")
    if src.dims[1] != depth:
        raise InvalidArguments(f"{shapes}: K is {src.dims[1]!r} in src but {depth!r} in weights")
    if dst.dims != (expected := (*dst.dims[:-2], src.dims[0], dst_columns(columns, attr))):
        raise InvalidArguments(f"{shapes}: dst must be {expected}")
    for is_asked, what in (
        (dst.dtype.bits == 4, f"a dst of type {dst.dtype}"),
        (dst_mode(attr) != "static", "dynamic dst scales"),
        (attr.dropout or attr.rounding, "dropout or stochastic rounding"),
    ):
        if is_asked:
            raise Unimplemented(f"a grouped matmul does not take {what}")


def _operands(attr: Attr) -> dict[str, MemoryDesc]:
    found = {}
    for index, post_op in enumerate(attr.post_ops):
        if isinstance(post_op, Binary | Select):
            found[f"post_op_{index}"] = post_op.desc
        if isinstance(post_op, Select):
            found[f"post_op_{index}_cond"] = post_op.cond
    return found


def _goes_by_group(operand: MemoryDesc, groups: int, dst: MemoryDesc) -> bool:
    """oneDNN's [G, 1] does too, unless it could be [M, 1]."""
    if len(operand.dims) != 2:
        return len(operand.dims) == 3
    return operand.dims[0] == groups and dst.dims[0] not in (groups, RUNTIME)


def _with_axis(view: View, axis: int, extent: int) -> View:
    def inserted(values: tuple[Any, ...], value: Any) -> tuple[Any, ...]:
        return (*values[:axis], value, *values[axis:])

    return attrs.evolve(
        view,
        desc=with_axes(view.desc, inserted(view.axes, UNIT)),
        extents=inserted(view.extents, extent),
        groups=inserted(view.groups, 1),
    )
