"""Validates a convolution or a deconvolution, and sends it to the gemm or to a direct kernel."""

import contextlib
from typing import Any, ClassVar

import attrs

from ..._codegen.patches import Patches
from ..._codegen.problem import MAX_INDEX
from ..._codegen.view import View
from ..._codegen.window import Window
from ..._core.axes import UNIT, LayoutError
from ..._core.dtypes import DType
from ..._core.errors import InvalidArguments, Unimplemented
from ..._core.extents import RUNTIME, Dims, product
from ..._core.memory_desc import MemoryDesc, layout_of, require_desc, with_axes
from ..._core.tags import AXIS_LETTERS
from ..._runtime.engine import Engine
from ...attrs.attr import Attr, parameters
from ...attrs.post_ops import glu_of
from ...gpu.generic.convolution.direct import DIRECT, ConvolutionProblem
from ..base import layouts
from ..base.descriptor import Descriptor, Work
from ..base.layouts import Views
from ..base.side_views import Descs, dst_mode, side_views
from ..base.window import window_of
from ..gemm import gemm_work
from .implicit_gemm import gemm_views, weights_desc


class _Convolution(Descriptor):
    _prop_kind = "forward_inference"
    _is_transposed: ClassVar[bool]

    def __init__(
        self,
        engine: Engine,
        src: MemoryDesc,
        weights: MemoryDesc,
        dst: MemoryDesc,
        bias: MemoryDesc | None = None,
        attr: Attr | None = None,
        *,
        strides: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        impl: str | None = None,
    ) -> None:
        descs = {"src": src, "weights": weights, "bias": bias, "dst": dst}
        rank, filters = len(require_desc("src", src).dims), require_desc("weights", weights).dims
        if not 3 <= rank <= 5 or len(filters) not in (rank, rank + 1):
            raise InvalidArguments(
                f"src has dims {src.dims} and weights {filters}: src needs 3 to 5 axes, and "
                "weights as many, or one more for groups"
            )
        if RUNTIME in filters + src.dims[1:]:
            raise Unimplemented(
                f"src has dims {src.dims} and weights {filters}: only N may be RUNTIME"
            )
        self._window = window_of(rank - 2, filters[2 - rank :], strides, padding, dilation)
        self._has_groups = len(filters) > rank
        self._filters = filters if self._has_groups else (1, *filters)
        super().__init__(engine, descs, attr, impl, self._window)

    def _views(self, descs: Descs) -> dict[str, View]:
        self._check_dims(descs)
        self._check_attr()
        views = {}
        for name in self._given:
            desc = self._weights(descs[name]) if name == "weights" else _channels_last(descs[name])
            views[name] = View.of(name, desc, written=name == "dst")
        for name, view in side_views(self.attr, views, descs, ("src", "weights", "dst")).items():
            views[name] = attrs.evolve(view, desc=_channels_last(view.desc))
        return views

    def _check_dims(self, descs: Descs) -> None:
        src, dst, (groups, outputs, inputs, *_) = (
            descs["src"].dims,
            descs["dst"].dims,
            self._filters,
        )
        shapes = f"src {src}, weights {descs['weights'].dims}, dst {dst}"
        if len(dst) != len(src) or dst[0] != src[0]:
            raise InvalidArguments(f"{shapes}: dst must have src's rank and its first axis")
        if (src[1], dst[1]) != (groups * inputs, groups * outputs):
            raise InvalidArguments(
                f"{shapes}: the weights take {groups * inputs} channels to {groups * outputs}"
            )
        larger, smaller = ("dst", "src") if self._is_transposed else ("src", "dst")
        expected = self._window.output(descs[larger].dims[2:])
        if descs[smaller].dims[2:] != expected or RUNTIME in dst[1:]:
            raise InvalidArguments(
                f"{shapes}: with these strides, padding and dilation, {smaller}'s spatial axes "
                f"must be {expected}"
            )
        if "bias" in descs and descs["bias"].dims != dst[1:2]:
            raise InvalidArguments(f"bias has dims {descs['bias'].dims}, not {dst[1:2]}")
        for name, desc in descs.items():
            if not desc.is_any and RUNTIME in desc.strides:
                raise Unimplemented(f"{name} has strides {desc.strides}, but none may be RUNTIME")
        if descs["src"].dtype == DType.e8m0:
            raise Unimplemented("src is e8m0, which has no zero to pad with")

    def _check_attr(self) -> None:
        attr, by_output = self.attr, 0b11 if self._has_groups else 0b1
        masks = dict.fromkeys(("src_zero_points", "dst_scales", "dst_zero_points"), 0b10)
        masks |= {"src_scales": 0, "weights_scales": by_output, "weights_zero_points": by_output}
        for name, _, _, quant in parameters(attr):
            if name not in masks or quant.mask & ~masks[name] or max(quant.groups, default=1) > 1:
                allowed = f"only the mask {masks[name]} or less" if name in masks else "none"
                raise Unimplemented(f"{name} is {quant}, but a {self._kind} takes {allowed}")
        if glu_of(attr.post_ops) or attr.codebooks or attr.dropout or attr.rounding:
            raise Unimplemented(f"a {self._kind} takes no Glu, codebook, dropout or rounding mode")
        if dst_mode(attr) != "static":
            raise Unimplemented(f"a {self._kind} takes no dynamic scales")

    @property
    def _is_depthwise(self) -> bool:
        return self._filters[0] > 1 and self._filters[1:3] == (1, 1) and not self._is_transposed

    def _weights(self, desc: MemoryDesc) -> MemoryDesc:
        """`any` is left to the gemm's kernel, unless its blocks along K could span two taps."""
        if not desc.is_any:
            return desc
        letters = AXIS_LETTERS[: len(desc.dims)]
        if self._is_depthwise:
            return MemoryDesc(desc.dims, desc.dtype, letters[1:] + letters[0])
        src = self._given["src"].dtype
        may_be_blocked = desc.dtype.bits == 4 or desc.dtype.bits < src.bits == 16
        if self._filters[2] % 32 and may_be_blocked:
            inputs = 1 + self._has_groups
            tag = letters[:inputs] + letters[inputs + 1 :] + letters[inputs]
            return MemoryDesc(desc.dims, desc.dtype, tag)
        return desc

    def _work(self, views: Views) -> Work:
        dst = views["dst"].extents
        full = dict(views)
        for name, view in views.items():
            if name == "bias":
                full[name] = _widened(view, (None, 0, *[None] * (len(dst) - 2)), dst)
            elif name.startswith("weights") and not self._has_groups:
                full[name] = _widened(view, (None, *range(len(dst))), self._filters)
        extents = (*self._filters, *views["src"].extents, *dst)
        if not (self._is_depthwise or 0 in extents or product((dst[0], *dst[2:])) > MAX_INDEX):
            inputs, channels = views["src"].extents[2:], self._filters[2]
            patches = Patches(self._window, self._is_transposed, inputs, dst[2:], channels)
            with contextlib.suppress(LayoutError, Unimplemented):
                return gemm_work(gemm_views(full, patches), self.attr)
        return [(DIRECT, self._direct_problem(full))]

    def _direct_problem(self, views: Views) -> ConvolutionProblem:
        rank = len(self._window.kernel)
        units, direct = (1,) * (3 - rank), {}
        for name, view in views.items():
            if name.startswith("weights"):
                order = (1, 2, *[None] * len(units), *range(3, 3 + rank), 0)
            else:
                order = (0, *[None] * len(units), *range(2, 2 + rank), 1)
            extents = tuple(1 if axis is None else view.extents[axis] for axis in order)
            direct[name] = _widened(view, order, extents)
        kernel, strides, before, after, dilation = attrs.astuple(self._window)
        zeros = (0,) * len(units)
        return ConvolutionProblem(
            **layouts.problem_fields(self.attr, direct),
            window=Window(
                units + kernel, units + strides, zeros + before, zeros + after, units + dilation
            ),
            is_transposed=self._is_transposed,
        )

    def _argument_desc(self, argument: str, resolved: MemoryDesc) -> MemoryDesc:
        """Only the weights are still `any`. The direct kernels leave them as they see them."""
        if len(resolved.dims) == 3:
            axes = layout_of(weights_desc(resolved, self._filters)).axes
        else:
            outputs, inputs, *spatial, groups = layout_of(resolved).axes
            axes = (groups, outputs, inputs, *spatial[-len(self._window.kernel) :])
        return with_axes(resolved, axes[not self._has_groups :])

    def _problem_text(self, descs: Descs) -> tuple[str, str]:
        (images, inputs, *before), (_, outputs, *after) = descs["src"].dims, descs["dst"].dims
        groups = f"g{self._filters[0]}" if self._has_groups else ""
        spatial = self._window.text(tuple(before), tuple(after))
        return f"alg:{self._kind}_direct", f"{groups}mb{images!r}_ic{inputs}oc{outputs}_{spatial}"


class ConvolutionDesc(_Convolution):
    """src is [N, IC, spatial..] and dst [N, OC, spatial..], with 1 to 3 spatial axes.

    `weights` are [OC, IC, kernel..], or [G, OC / G, IC / G, kernel..] in groups, and `bias` is
    [OC]. Each option is a number, or has an entry for each spatial axis. An entry of `padding` may
    be a pair, (before, after). `dilation=1` is dense.
    """

    _kind = "convolution"
    _is_transposed = False


class DeconvolutionDesc(_Convolution):
    """The transpose of the convolution that takes dst's shape to src's, with the same options.

    `weights` are [OC, IC, kernel..] here too, where OC counts dst's channels.
    """

    _kind = "deconvolution"
    _is_transposed = True


def _channels_last(desc: MemoryDesc) -> MemoryDesc:
    if not desc.is_any:
        return desc
    letters = AXIS_LETTERS[: len(desc.dims)]
    return MemoryDesc(desc.dims, desc.dtype, letters[:1] + letters[2:] + letters[1:2])


def _widened(view: View, order: tuple[int | None, ...], extents: Dims) -> View:
    """Its axes in `order`, with a new one, along which it repeats, for each None."""
    axes = [UNIT if axis is None else view.axes[axis] for axis in order]
    desc = with_axes(view.desc, axes)
    return attrs.evolve(view, desc=desc, extents=extents, groups=(1,) * len(order))
