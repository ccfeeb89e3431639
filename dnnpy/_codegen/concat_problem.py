"""The problem that concat kernels are asked about."""

import attrs

from .._core.extents import Dims
from .._core.frozen_map import FrozenMap
from .._core.memory_desc import layout_of
from .problem import Problem

RUNTIME_VALUES = "RUNTIME values"


@attrs.frozen(cache_hash=True, kw_only=True)
class ConcatProblem(Problem):
    """Each source, times its scale and through the eltwise post-ops, fills a slice of dst.

    Sources that are always empty, or in place, are absent, and their slices are left alone.
    """

    kind = "concat"
    writes_nibbles = True

    axis: int
    starts: FrozenMap[int]
    """For each source's view, in order, where its slice of dst begins along `axis`."""

    def extent(self, source: str) -> int:
        return self.views[source].extents[self.axis]

    def copies_bits(self, source: str) -> bool:
        is_scaled = f"{source}_scales" in self.views
        return self.views[source].dtype == self.dst.dtype and not (is_scaled or self.post_ops)

    @property
    def features(self) -> frozenset[str]:
        is_runtime = any(layout_of(view.desc).is_runtime for view in self.views.values())
        return frozenset([RUNTIME_VALUES] * is_runtime)

    @property
    def has_zero_extent(self) -> bool:
        """A source that is empty in one call just gets no work-groups."""
        return self.is_empty

    def fixed_axes(self, name: str) -> Dims | None:
        return ()

    def mergeable_axes(self) -> Dims:
        """None: the kernels merge the digits of layouts, which covers blocked axes too."""
        return ()
