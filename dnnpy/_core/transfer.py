"""Plans the copy of a view between host and device, so that it touches no other element."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import host_layout
from .axes import Axis
from .host_layout import Bytes
from .memory_desc import MemoryDesc, layout_of, with_axes
from .tags import Block


class Rectangle(NamedTuple):
    """Rows of `width` bytes, `pitch` apart in the buffer and `host_pitch` apart on the host."""

    start: int
    host_start: int
    width: int
    rows: int = 1
    pitch: int = 0
    host_pitch: int = 0

    def split_off_last_row(self) -> tuple["Rectangle", "Rectangle"]:
        rows = self.rows - 1
        start, host_start = self.start + rows * self.pitch, self.host_start + rows * self.host_pitch
        return self._replace(rows=rows), Rectangle(start, host_start, self.width)


class Transfer:
    """The bytes that hold a tensor's elements, side by side on the host with the gaps left out."""

    def __init__(self, desc: MemoryDesc, base: int) -> None:
        """`base` is the index of the first element in the buffer."""
        self._desc = self._packed = desc
        self._bits = bits = desc.dtype.bits
        self._first = base * bits % 8 // 4
        """1 when a 4-bit tensor starts in the high half of a byte."""
        self._places: NDArray[np.int64] | None = None
        """Each element's index on the host, where strides cannot give it."""
        self.parts: list[Rectangle] = []
        self.nbytes = 0
        self.shares_bytes = False
        """Whether half of some byte belongs to another tensor."""

        layout = layout_of(desc)
        # A block of one element has any stride, and would break up a run.
        digits = [digit for axis in layout.axes for digit in axis.digits if digit.size != 1]
        runs = _joined(sorted((d for d in digits if d.stride), key=lambda digit: digit.stride))
        run = runs.pop(0).size if runs and runs[0].stride == 1 else 1
        is_box = math.prod(digit.size for digit in digits) == math.prod(desc.padded_dims)
        if is_box and not layout.overlaps and not any(digit.stride * bits % 8 for digit in runs):
            self._plan_box(base * bits // 8, run, runs)
        else:
            self._plan_elements(base)

    def pack(self, values: NDArray[Any], old: Bytes | None) -> Bytes:
        """`old` is what the device holds, if bytes are shared. The result may view `values`."""
        if self._places is None and layout_of(self._packed).is_row_major:
            return host_layout.row_major_bytes(values)
        raw = np.empty(self.nbytes, np.uint8) if old is None else old
        host_layout.scatter(values, self._packed, raw, self._first, self._places)
        return raw

    def unpack(self, raw: Bytes) -> NDArray[Any]:
        if self._places is None and layout_of(self._packed).is_row_major:
            return raw.view(self._desc.dtype.numpy).reshape(self._desc.dims)
        return host_layout.gather(self._packed, raw, self._first, self._places)

    def _plan_box(self, start: int, run: int, outer: list[Block]) -> None:
        """Runs of `run` elements, repeated along the `outer` digits. The longest gives the rows."""
        bits = self._bits
        width = ((self._first + run) * bits + 7) // 8
        self.shares_bytes = width * 8 != run * bits
        self.nbytes = width
        steps = []
        for size, stride in outer:
            steps.append((size, stride * bits // 8, self.nbytes))
            self.nbytes *= size
        if not steps:
            self.parts = [Rectangle(start, 0, width)]
            return

        def packed(stride: int) -> int:
            """Within a joined digit, strides keep their ratio."""
            for digit, (_, _, host_pitch) in zip(outer[::-1], steps[::-1], strict=True):
                if stride >= digit.stride:
                    return stride // digit.stride * (host_pitch * 8 // bits)
            return stride

        axes = [
            Axis(extent, padded, packed(stride), tuple(Block(n, packed(s)) for n, s in blocks))
            for extent, padded, stride, blocks in layout_of(self._desc).axes
        ]
        self._packed = with_axes(self._desc, axes)
        rows, *others = sorted(steps, reverse=True)
        for indices in itertools.product(*(range(size) for size, _, _ in others)):
            device, host = (
                sum(index * step[side] for index, step in zip(indices, others, strict=True))
                for side in (1, 2)
            )
            self.parts.append(Rectangle(start + device, host, width, *rows))

    def _plan_elements(self, base: int) -> None:
        """For overlapping strides, a part that ends inside a block, and rows in half bytes."""
        offsets = base + host_layout.element_offsets(self._desc)
        per_cell, size = max(1, 8 // self._bits), max(1, self._bits // 8)
        cells = np.unique(offsets // per_cell)
        self._places = np.searchsorted(cells, offsets // per_cell) * per_cell + offsets % per_cell
        self.nbytes = cells.size * size
        self.shares_bytes = per_cell > 1 and np.unique(offsets).size != cells.size * per_cell
        edges = [0, *(np.flatnonzero(np.diff(cells) > 1) + 1).tolist(), cells.size]
        for first, end in itertools.pairwise(edges):
            self._add_row(int(cells[first]) * size, first * size, (end - first) * size)

    def _add_row(self, start: int, host_start: int, width: int) -> None:
        last = self.parts[-1] if self.parts else None
        if last and last.width == width:
            pitch = last.pitch or start - last.start
            if start == last.start + last.rows * pitch:
                self.parts[-1] = last._replace(rows=last.rows + 1, pitch=pitch, host_pitch=width)
                return
        self.parts.append(Rectangle(start, host_start, width))


def _joined(digits: list[Block]) -> list[Block]:
    """Digits by rising stride, with those that continue each other made one."""
    joined: list[Block] = []
    for size, stride in digits:
        if joined and joined[-1].size * joined[-1].stride == stride:
            joined[-1] = Block(joined[-1].size * size, joined[-1].stride)
        else:
            joined.append(Block(size, stride))
    return joined
