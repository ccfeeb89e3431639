"""A convolution's src as the gemm's, with no copy: the C that finds an element of a patch."""

import attrs

from .._core.extents import Dims
from .window import Window


@attrs.frozen(cache_hash=True)
class Patches:
    """Batch b is a group, row i an image and an output, and column j a tap and a channel."""

    window: Window
    is_transposed: bool
    """A deconvolution: the window slides over the outputs, and src's elements are its positions."""
    inputs: Dims
    outputs: Dims
    channels: int
    """Of one group."""

    @property
    def has_gaps(self) -> bool:
        """Whether some tap finds no element."""
        window = self.window
        if self.is_transposed:
            return (*window.kernel, *window.strides, *self.outputs) != (
                *(1,) * 2 * len(self.inputs),
                *self.inputs,
            ) or any(window.before)
        last = zip(self.outputs, window.strides, window.kernel, window.dilation, strict=True)
        reaches = ((o - 1) * stride + (k - 1) * dilation for o, stride, k, dilation in last)
        return any(window.before) or any(
            r >= size for r, size in zip(reaches, self.inputs, strict=True)
        )

    def indices(self) -> tuple[list[str], str]:
        """C for the image, the channel and each spatial index, and for whether they exist."""
        image, *outputs = _digits("i", self.outputs)
        *taps, channel = self._taps()
        places, conditions = zip(*map(self._place, range(len(taps)), outputs, taps), strict=True)
        return [image, channel, *places], " & ".join(conditions) if self.has_gaps else "1"

    @property
    def has_few_positions(self) -> bool:
        """Whether patches.h has a bit for each position of the kernel along each axis."""
        return sum(self.window.kernel) < 32 or not self.has_gaps

    def row_part(self) -> tuple[str, list[str], str]:
        """C for the image, the signed spatial indices of the first tap, and the gaps' bits."""
        image, *outputs = _digits("i", self.outputs)
        window, origins, gaps = self.window, [], []
        for axis, (output, stride) in enumerate(zip(outputs, window.strides, strict=True)):
            before, first = window.before[axis], sum(window.kernel[:axis])
            if self.is_transposed:
                lift = max(0, -before)  # So that the division rounds down.
                origins.append(f"(idx)(({output} + {before + lift * stride}) / {stride}) - {lift}")
            else:
                origins.append(f"(idx)({output}) * {stride} - {before}")
            for tap in range(window.kernel[axis] * self.has_gaps):
                gaps.append(f"(uint)!({self._place(axis, output, str(tap))[1]}) << {first + tap}")
        return image, origins, " | ".join(gaps) or "0"

    def column_part(self) -> tuple[str, list[str], str]:
        """C for the channel, the distances from the first tap, and the tap's bits."""
        *taps, channel = self._taps()
        window, distances, bits = self.window, [], []
        for axis, tap in enumerate(taps):
            distance = f"{tap} * {window.dilation[axis]}"
            back = f"-(idx)({distance} / {window.strides[axis]})"
            distances.append(back if self.is_transposed else f"(idx)({distance})")
            bits.append(f"1u << ({tap} + {sum(window.kernel[:axis])})")
        return channel, distances, " | ".join(bits) if self.has_gaps else "1"

    def _taps(self) -> list[str]:
        """C for the kernel's position along each axis, and then for src's channel."""
        *taps, channel = _digits("j", (*self.window.kernel[1:], self.channels))
        return [*taps, f"((b) * {self.channels} + {channel})"]

    def _place(self, axis: int, output: str, tap: str) -> tuple[str, str]:
        """C for an index of src, and for whether it exists."""
        window, size = self.window, self.inputs[axis]
        stride, before, dilation = window.strides[axis], window.before[axis], window.dilation[axis]
        if self.is_transposed:
            spread = f"({output} + {before} - {tap} * {dilation})"
            return (
                f"({spread} / {stride})",
                f"{spread} < {size * stride} & {spread} % {stride} == 0",
            )
        place = f"({output} * {stride} - {before} + {tap} * {dilation})"
        return place, f"{place} < {size}"


def _digits(flat: str, inner: Dims) -> list[str]:
    """They are unsigned, so that a place before the first compares as beyond the last."""
    digits, rest = [], f"(uidx)({flat})"
    for size in reversed(inner):
        digits.append(f"{rest} % {size}")
        rest += f" / {size}"
    return [rest, *reversed(digits)]
