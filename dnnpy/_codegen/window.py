"""The sliding window of a convolution or a pooling."""

import attrs

from .._core.extents import Dims


@attrs.frozen(cache_hash=True)
class Window:
    """Along each spatial axis, tap k of output o reads `o * stride - before + k * dilation`."""

    kernel: Dims
    strides: Dims
    before: Dims
    after: Dims
    dilation: Dims

    def output(self, spatial: Dims) -> Dims:
        """The quotient is truncated, as in oneDNN."""
        extents = []
        for size, kernel, stride, before, after, dilation in zip(
            spatial, *attrs.astuple(self), strict=True
        ):
            room = size + before + after - (kernel - 1) * dilation - 1
            extents.append((room // stride if room >= 0 else -(-room // stride)) + 1)
        return tuple(extents)

    def text(self, inputs: Dims, outputs: Dims) -> str:
        """As benchdnn and verbose lines have it, where a dense dilation is 0."""
        rows = zip("dhw"[-len(inputs) :], inputs, outputs, *attrs.astuple(self), strict=True)
        return "_".join(
            f"i{a}{i}o{a}{o}k{a}{kernel}s{a}{stride}d{a}{dilation - 1}p{a}{before}"
            for a, i, o, kernel, stride, before, _, dilation in rows
        )
