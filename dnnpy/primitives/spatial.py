"""Pooling and resampling."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes

from .._codegen.view import View
from .._core.errors import InvalidArguments
from .._core.extents import RUNTIME
from .._core.memory_desc import MemoryDesc, require_desc
from .._runtime.engine import Engine
from ..attrs.attr import Attr
from ..attrs.choices import one_of
from ..gpu.generic.spatial.spatial import POOLING, RESAMPLING, PoolingProblem, ResamplingProblem
from .base import images, layouts
from .base.descriptor import Descriptor, Work
from .base.layouts import Views
from .base.side_views import Descs
from .base.window import window_of
from .reduction import reduction_work

_POOLING_ALGS = ("max", "avg_include_padding", "avg_exclude_padding")


class _SpatialDesc(Descriptor):
    _prop_kind = "forward_inference"

    def _views(self, descs: Descs) -> dict[str, View]:
        images.check_images(descs["src"], descs["dst"])
        images.require_any_order(self.attr)
        src, dst = self._laid_out(descs)
        views = {"src": View.of("src", src), "dst": View.of("dst", dst, written=True)}
        return layouts.with_side_views(self.attr, views, descs, ())

    @staticmethod
    def _laid_out(descs: Descs) -> tuple[MemoryDesc, ...]:
        default = images.channels_last(len(descs["src"].dims))
        return images.laid_out_alike(descs["src"], descs["dst"], default)

    def _fields(self, views: Views) -> dict[str, Any]:
        """The order is that of the descriptor's own src, so that every call has the same."""
        if by_channels := images.has_channels_inside(self._laid_out(self._given)[0]):
            views = layouts.transposed(views, images.channels_last(len(views["src"].extents)))
        return {"by_channels": by_channels, **layouts.problem_fields(self.attr, views)}


class PoolingDesc(_SpatialDesc):
    """The maximum or the mean of a window that slides over src, which is [N, C, space...].

    `alg` is "max", "avg_include_padding" or "avg_exclude_padding". Each option is a number, or has
    an entry for each spatial axis; an entry of `padding` may be a (before, after) pair.
    `dilation=1` is dense.
    """

    _kind = "pooling"

    def __init__(
        self,
        engine: Engine,
        alg: str,
        src: MemoryDesc,
        dst: MemoryDesc,
        attr: Attr | None = None,
        *,
        kernel: int | Sequence[int],
        strides: int | Sequence[int] = 1,
        padding: int | Sequence[int | Sequence[int]] = 0,
        dilation: int | Sequence[int] = 1,
        impl: str | None = None,
    ) -> None:
        self._alg = one_of("alg", alg, _POOLING_ALGS, "pooling_")
        images.check_images(require_desc("src", src), require_desc("dst", dst))
        self._window = window_of(len(src.dims) - 2, kernel, strides, padding, dilation)
        super().__init__(engine, {"src": src, "dst": dst}, attr, impl, (self._alg, self._window))

    def _views(self, descs: Descs) -> dict[str, View]:
        views, window = super()._views(descs), self._window
        inputs, outputs = descs["src"].dims[2:], descs["dst"].dims[2:]
        pairs = zip(inputs, window.output(inputs), strict=True)
        expected = tuple(RUNTIME if size == RUNTIME else made for size, made in pairs)
        if outputs != expected:
            raise InvalidArguments(
                f"dst has spatial dims {outputs}, but this window makes {expected} of {inputs}"
            )
        for axis, size in enumerate(inputs if self._alg == "avg_exclude_padding" else ()):
            if size != RUNTIME and not self._sees_src(axis, size, outputs[axis]):
                raise InvalidArguments(
                    f"along axis {axis + 2}, a window may lie wholly in the padding, and "
                    "avg_exclude_padding would divide by 0"
                )
        return views

    def _sees_src(self, axis: int, size: int, outputs: int) -> bool:
        window = self._window
        taps, apart = window.kernel[axis], window.dilation[axis]
        last_start = (outputs - 1) * window.strides[axis] - window.before[axis]
        steps_over = taps > 1 and apart > size
        reaches = window.before[axis] <= (taps - 1) * apart and last_start < size
        return not outputs or (reaches and not steps_over)

    def _work(self, views: Views) -> Work:
        src, dst = self._laid_out(self._given)
        window = self._window
        is_global = window.kernel == src.dims[2:] and set(dst.dims[2:]) == {1}
        is_dense = not any(window.before) and set(window.dilation) == {1}
        if is_global and is_dense and self._alg != "max":  # Few results, with many terms each.
            return reduction_work(views, self.attr, src, dst, alg="mean")
        info = ml_dtypes.iinfo if dst.dtype.is_integer else ml_dtypes.finfo
        fields = {"lowest": float(info(dst.dtype.numpy).min), **self._fields(views)}
        return [(POOLING, PoolingProblem(alg=self._alg, window=window, **fields))]

    def _problem_text(self, descs: Descs) -> tuple[str, str]:
        src, dst = descs["src"].dims, descs["dst"].dims
        space = self._window.text(src[2:], dst[2:]).replace(repr(RUNTIME), "*")
        return f"alg:pooling_{self._alg}", f"{images.keyed(mb=src[0], ic=src[1])}_{space}"


class ResamplingDesc(_SpatialDesc):
    """Resizes src, which is [N, C, space...], to dst's dims. `alg` is "nearest" or "linear".

    Output `o` lies at `(o + 0.5) * I / O - 0.5`, as with torch's "nearest-exact" and
    `align_corners=False`.
    """

    _kind = "resampling"

    def __init__(
        self,
        engine: Engine,
        alg: str,
        src: MemoryDesc,
        dst: MemoryDesc,
        attr: Attr | None = None,
        *,
        impl: str | None = None,
    ) -> None:
        self._alg = one_of("alg", alg, ("nearest", "linear"), "resampling_")
        super().__init__(engine, {"src": src, "dst": dst}, attr, impl, self._alg)

    def _views(self, descs: Descs) -> dict[str, View]:
        src, dst = descs["src"].dims, descs["dst"].dims
        if 0 in src and 0 not in dst:
            raise InvalidArguments(f"src has dims {src}, so there is nothing to fill {dst} from")
        return super()._views(descs)

    def _work(self, views: Views) -> Work:
        return [(RESAMPLING, ResamplingProblem(alg=self._alg, **self._fields(views)))]

    def _problem_text(self, descs: Descs) -> tuple[str, str]:
        src, dst = descs["src"].dims, descs["dst"].dims
        axes = zip(images.spatial_letters(src), src[2:], dst[2:], strict=True)
        space = (images.keyed(**{f"i{a}": i, f"o{a}": o}) for a, i, o in axes)
        return f"alg:resampling_{self._alg}", "_".join((images.keyed(mb=src[0], ic=src[1]), *space))
