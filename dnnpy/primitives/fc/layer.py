"""What the three directions of a fully connected layer share."""

import functools
from collections.abc import Mapping
from typing import ClassVar

import attrs

from ..._codegen.view import View
from ..._core.axes import LayoutError
from ..._core.errors import InvalidArguments
from ..._core.extents import Dims, format_dims, product
from ..._core.memory_desc import MemoryDesc
from ..base.dispatch import Policy
from ..base.primitive import Settled
from ..base.side_views import Descs
from ..gemm import GemmHolder, dst_columns
from .features import feature_order, joined, parted


class LayerDesc(GemmHolder):
    """With 2D weights, src is [rows.., IC]. Otherwise it is [MB, IC, spatial..]."""

    _kind = "inner_product"
    _names: ClassVar[tuple[str, str, str, str]]
    """What this direction calls src, weights, dst and bias."""
    _written: ClassVar[tuple[str, ...]]
    _blocks_any = True

    def _main_views(self, descs: Descs) -> dict[str, View]:
        self._check_dims(descs)
        return {
            name: View.of(name, descs[name], written=name in self._written) for name in self._given
        }

    def _check_dims(self, descs: Descs) -> None:
        src_name, weights_name, dst_name, bias_name = self._names
        src, weights, dst = (descs[name].dims for name in self._names[:3])

        def fail(rule: str) -> InvalidArguments:
            shapes = f"{src_name} {src}, {weights_name} {weights}, {dst_name} {dst}"
            return InvalidArguments(f"{shapes}: {rule}")

        if min(len(src), len(weights)) < 2:
            raise fail(f"{src_name} and {weights_name} need a rank of at least 2")
        if len(weights) not in (2, len(src)):
            raise fail(f"{weights_name} must be [OC, IC], or have the rank of {src_name}")
        rows, features = src[: 1 - len(weights)], src[1 - len(weights) :]
        if features != weights[1:]:
            raise fail(
                f"{weights_name} are [OC, IC, spatial...], so they must end in "
                f"{format_dims(features)} as {src_name} does"
            )
        if dst != (wanted := (*rows, dst_columns(weights[0], self.attr))):
            raise fail(f"{dst_name} must be {wanted}")
        if bias_name in descs and descs[bias_name].dims != weights[:1]:
            raise InvalidArguments(
                f"{bias_name} has dims {descs[bias_name].dims}, but must be [OC]: {weights[:1]}"
            )

    @property
    def _is_spatial(self) -> bool:
        return len(self._given[self._names[1]].dims) > 2

    def _has_features(self, argument: str) -> bool:
        return self._is_spatial and argument.startswith(self._names[:2])

    @functools.cached_property
    def _described(self) -> dict[str, View]:
        return self._views(self._given)

    @functools.cached_property
    def _order(self) -> Dims:
        """It follows from the descriptors given, so every call flattens its tensors alike."""
        views = self._described
        src, weights = self._names[:2]
        followers = (view for name, view in views.items() if self._has_features(name))
        return feature_order((views[weights], views[src]), followers)

    def _flattened(self, views: Mapping[str, View]) -> dict[str, View]:
        flat = dict(views)
        for name in filter(self._has_features, views):
            view = flat[name] = joined(views[name], self._order)
            if view.desc.is_any and not self._blocks_any:
                flat[name] = attrs.evolve(view, desc=MemoryDesc(view.desc.dims, view.dtype))
        return flat

    def _argument_desc(self, argument: str, resolved: MemoryDesc) -> MemoryDesc:
        if not self._has_features(argument):
            return resolved
        return parted(resolved, self._described[argument].desc.dims, self._order)

    def _settle(self, policy: Policy) -> Settled:
        try:
            return super()._settle(policy)
        except LayoutError:  # The gemm's blocks span two of the axes that it sees as one.
            self._blocks_any = False
            return super()._settle(policy)

    def _problem_text(self, descs: Descs) -> tuple[str, str]:
        (outputs, inputs, *spatial), dst = (descs[name].dims for name in self._names[1:3])
        labels = ("id", "ih", "iw")[-len(spatial) :] if spatial else ()
        if len(spatial) > 3:
            spatial = [product(spatial[:-2]), *spatial[-2:]]
        fields = zip(
            ("mb", "ic", *labels, "oc"), (product(dst[:-1]), inputs, *spatial, outputs), strict=True
        )
        return "", "".join(f"{label}{format_dims([extent])}" for label, extent in fields)
