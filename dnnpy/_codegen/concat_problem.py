"""The problem that concat kernels are asked about."""

import attrs

from .._core.extents import Dims
from .._core.frozen_map import FrozenMap
from .problem import Problem


@attrs.frozen(cache_hash=True, kw_only=True)
class ConcatProblem(Problem):
    """Each source, times its scale and through the eltwise post-ops, fills a slice of dst.

    Sources that are empty or already in place are absent, and their slices are left alone.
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

    def mergeable_axes(self) -> Dims:
        """None: the kernels merge the digits of layouts, which covers blocked axes too."""
        return ()
