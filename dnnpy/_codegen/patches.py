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
        *taps, channel = _digits("j", (*self.window.kernel[1:], self.channels))
        places, conditions = [], []
        for size, output, tap, stride, before, dilation in zip(
            self.inputs,
            outputs,
            taps,
            self.window.strides,
            self.window.before,
            self.window.dilation,
            strict=True,
        ):
            if self.is_transposed:
                spread = f"({output} + {before} - {tap} * {dilation})"
                places.append(f"({spread} / {stride})")
                conditions.append(f"{spread} < {size * stride} & {spread} % {stride} == 0")
            else:
                places.append(f"({output} * {stride} - {before} + {tap} * {dilation})")
                conditions.append(f"{places[-1]} < {size}")
        exists = " & ".join(conditions) if self.has_gaps else "1"
        return [image, f"((b) * {self.channels} + {channel})", *places], exists


def _digits(flat: str, inner: Dims) -> list[str]:
    """They are unsigned, so that a place before the first compares as beyond the last."""
    digits, rest = [], f"(uidx)({flat})"
    for size in reversed(inner):
        digits.append(f"{rest} % {size}")
        rest += f" / {size}"
    return [rest, *reversed(digits)]
