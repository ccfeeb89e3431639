"""RMS norm, layer norm and group norm."""

from collections.abc import Hashable, Mapping

import attrs

from .._codegen.view import View
from .._core.axes import UNIT
from .._core.errors import InvalidArguments
from .._core.extents import RUNTIME, as_integer
from .._core.memory_desc import MemoryDesc, layout_of, with_axes
from .._runtime.engine import Engine
from ..attrs.attr import Attr
from ..attrs.choices import as_real
from ..gpu.generic.reduction.problems import GroupNormProblem
from ..gpu.generic.reduction.tiles import GROUP_NORM
from ..gpu.generic.rows.rows import LAYER_NORM, RMS_NORM, LayerNormProblem, RmsNormProblem
from .base import images, layouts
from .base.descriptor import Descriptor, Work
from .base.layouts import Views
from .base.side_views import Descs, broadcast_view

_STATISTICS = ("mean", "variance")
_OPERANDS = ("weights", "bias", *_STATISTICS)


class _NormDesc(Descriptor):
    _prop_kind = "forward_inference"
    _in_place = ("src",)

    def _describe(
        self,
        engine: Engine,
        src: MemoryDesc,
        operands: Mapping[str, MemoryDesc | None],
        dst: MemoryDesc | None,
        attr: Attr | None,
        impl: str | None,
        epsilon: float,
        *settings: Hashable,
    ) -> None:
        self._epsilon = as_real("epsilon", epsilon)
        if self._epsilon < 0:
            raise InvalidArguments(f"epsilon={epsilon} must be at least 0")
        descs = {"src": src} | {name: desc for name, desc in operands.items() if desc is not None}
        if ("mean" in descs) != ("variance" in descs):
            raise InvalidArguments("give both mean and variance, or neither")
        descs["dst"] = layouts.output_like("src", src, dst)
        key = (self._epsilon, *settings) if settings else self._epsilon
        Descriptor.__init__(self, engine, descs, attr, impl, key)

    def _views(self, descs: Descs) -> dict[str, View]:
        views = layouts.same_shape_views(descs, ["src"], "dst")
        if not descs["src"].dims:
            raise InvalidArguments("src has rank 0, but needs an axis to take the mean over")
        for name in filter(descs.__contains__, _OPERANDS):
            views[name] = View.of(name, layouts.laid_out_like(descs[name], ()))
        self._broadcast(views)
        return layouts.with_side_views(self.attr, views, descs, ("src", "dst"))

    def _broadcast(self, views: Views) -> dict[str, View]:
        """With each operand read over dst's axes."""
        return {
            name: self._operand_view(name, view.desc, views["dst"]) if name in _OPERANDS else view
            for name, view in views.items()
        }

    def _operand_view(self, name: str, desc: MemoryDesc, dst: View) -> View:
        axes = layout_of(desc).axes + (UNIT,) * (name in _STATISTICS)
        ones = (UNIT,) * (len(dst.extents) - len(axes))
        return broadcast_view(name, with_axes(desc, ones + axes), dst.extents)

    def _flags(self) -> str:
        letters = {"G": "mean", "C": "weights", "H": "bias"}
        return "flags:" + "".join(flag for flag, name in letters.items() if name in self._given)


class RmsNormDesc(_NormDesc):
    """`dst = src / sqrt(mean(src ** 2) + epsilon) * weights`, the mean being over the last axis.

    `weights` is optional, and broadcasts against src as in numpy. dst may be src, in place.
    """

    _kind = "rms_norm"

    def __init__(
        self,
        engine: Engine,
        src: MemoryDesc,
        weights: MemoryDesc | None = None,
        dst: MemoryDesc | None = None,
        attr: Attr | None = None,
        *,
        epsilon: float = 1e-5,
        impl: str | None = None,
    ) -> None:
        self._describe(engine, src, {"weights": weights}, dst, attr, impl, epsilon)

    def _work(self, views: Views) -> Work:
        fields = layouts.problem_fields(self.attr, self._broadcast(views))
        return [(RMS_NORM, RmsNormProblem(epsilon=self._epsilon, **fields))]

    def _problem_text(self, descs: Descs) -> tuple[str, str]:
        return f"epsilon:{self._epsilon:g}", super()._problem_text(descs)[1]


class LayerNormDesc(_NormDesc):
    """`dst = (src - mean) / sqrt(variance + epsilon) * weights + bias`, over the last axis.

    `weights` and `bias` are optional, and broadcast against src as in numpy. dst may be src, in
    place. `mean` and `variance`, if given, are inputs with src's dims less the last.
    """

    _kind = "layer_normalization"

    def __init__(
        self,
        engine: Engine,
        src: MemoryDesc,
        weights: MemoryDesc | None = None,
        bias: MemoryDesc | None = None,
        dst: MemoryDesc | None = None,
        attr: Attr | None = None,
        *,
        epsilon: float = 1e-5,
        mean: MemoryDesc | None = None,
        variance: MemoryDesc | None = None,
        impl: str | None = None,
    ) -> None:
        operands = {"weights": weights, "bias": bias, "mean": mean, "variance": variance}
        self._describe(engine, src, operands, dst, attr, impl, epsilon)

    def _work(self, views: Views) -> Work:
        fields = layouts.problem_fields(self.attr, self._broadcast(views))
        return [(LAYER_NORM, LayerNormProblem(epsilon=self._epsilon, **fields))]

    def _problem_text(self, descs: Descs) -> tuple[str, str]:
        return self._flags(), super()._problem_text(descs)[1]


class GroupNormDesc(_NormDesc):
    """Layer norm over each of `groups` runs of channels, and all space, of src [N, C, space...].

    `weights` and `bias` are optional, and [C]. dst may be src, in place. `mean` and `variance`, if
    given, are inputs of [N, groups] or [1, groups].
    """

    _kind = "group_normalization"

    def __init__(
        self,
        engine: Engine,
        src: MemoryDesc,
        weights: MemoryDesc | None = None,
        bias: MemoryDesc | None = None,
        dst: MemoryDesc | None = None,
        attr: Attr | None = None,
        *,
        groups: int,
        epsilon: float = 1e-5,
        mean: MemoryDesc | None = None,
        variance: MemoryDesc | None = None,
        impl: str | None = None,
    ) -> None:
        self._groups = as_integer("groups", groups)
        operands = {"weights": weights, "bias": bias, "mean": mean, "variance": variance}
        self._describe(engine, src, operands, dst, attr, impl, epsilon, self._groups)

    def _views(self, descs: Descs) -> dict[str, View]:
        dims = descs["src"].dims
        if not 2 <= len(dims) <= 5 or dims[1] == RUNTIME:
            raise InvalidArguments(
                f"src has dims {dims}, but must be [N, C] and up to 3 more, with a known C"
            )
        if self._groups < 1 or dims[1] % self._groups:
            raise InvalidArguments(f"groups={self._groups} must divide src's {dims[1]} channels")
        images.require_any_order(self.attr)
        return super()._views({**descs, "src": self._source(descs)})

    @staticmethod
    def _source(descs: Descs) -> MemoryDesc:
        src, dst = descs["src"], descs["dst"]
        if src.dims != dst.dims:
            return src
        return images.laid_out_alike(src, dst, images.channels_last(len(src.dims)))[0]

    def _operand_view(self, name: str, desc: MemoryDesc, dst: View) -> View:
        (batch, channels), space = dst.extents[:2], (UNIT,) * (len(dst.extents) - 2)
        axes = layout_of(desc).axes
        if name not in _STATISTICS:
            if desc.dims != (channels,):
                raise InvalidArguments(f"{name} has dims {desc.dims}, but needs ({channels},)")
            return View.of(name, with_axes(desc, (UNIT, *axes, *space)), dst.extents)
        if desc.dims not in ((batch, self._groups), (1, self._groups)):
            raise InvalidArguments(
                f"{name} has dims {desc.dims}, but needs {(batch, self._groups)}, or 1 for N"
            )
        view = View.of(name, with_axes(desc, (*axes, *space)), dst.extents)
        return attrs.evolve(view, groups=(1, channels // self._groups or 1, *view.groups[2:]))

    def _work(self, views: Views) -> Work:
        src, views = self._source(self._given), self._broadcast(views)
        along_rows = len(src.dims) > 2 and not images.has_channels_inside(src)
        if not along_rows:
            views = layouts.transposed(views, images.channels_last(len(src.dims)))
        problem = GroupNormProblem(
            kept=1 + along_rows,
            along_rows=along_rows,
            group_channels=src.dims[1] // self._groups or 1,
            epsilon=self._epsilon,
            **layouts.problem_fields(self.attr, views),
        )
        return [(GROUP_NORM, problem)]

    def _problem_text(self, descs: Descs) -> tuple[str, str]:
        dims = descs["src"].dims
        space = {
            f"i{a}": size for a, size in zip(images.spatial_letters(dims), dims[2:], strict=True)
        }
        return self._flags(), images.keyed(g=self._groups, mb=dims[0], ic=dims[1], **space)
