"""Tiled transposes, between plain, channels-last and blocked layouts."""

import math

import attrs

from ...._codegen.accessors import offset_expression, storage_type
from ...._codegen.concat_sources import unravel
from ...._codegen.kernel import Kernel, Launch, require
from ...._codegen.problem import MAX_INDEX, ReorderProblem
from ...._codegen.source import Source
from ...._codegen.view import View
from ...._core.device_facts import DeviceFacts
from ...._core.extents import Dims, ceil_div
from ...._core.memory_desc import VECTOR_BITS, layout_of, with_axes

_ACCESS_TYPES = {8: "uchar", 16: "ushort", 32: "uint", 64: "uint2", 128: "uint4"}
_TILE_BYTES = 16384
_LINE_BYTES = 128
"""A cache line, and one row of the banks of local memory."""
_SQUARE_BYTES = 64
"""The longest row of a square that a CPU turns in its registers."""
_GROUP = 256
_LOADS = 4
"""How many vectors a GPU's work-item loads before it waits for any."""


class ReorderTranspose(Kernel[ReorderProblem]):
    name = "generic:reorder:transpose"
    writes_padding = True

    def check(self, problem: ReorderProblem, facts: DeviceFacts) -> None:
        axes = transposed_axes(problem)
        for index, axis in enumerate(problem.dst.axes):
            require(index in axes or axis.padded == axis.extent, f"dst pads axis {index}")

    def launches(self, problem: ReorderProblem, facts: DeviceFacts) -> list[Launch]:
        dst = problem.dst.desc
        return [transpose_launch(problem, facts, (0,) * len(dst.dims), dst.padded_dims)]


def innermost_axis(view: View) -> int:
    """The axis whose neighbours lie side by side, in a tensor that has at most one block."""
    name, desc = view.argument, view.desc
    require(not layout_of(desc).is_runtime, f"{name} has RUNTIME values")
    require(view.dtype.bits >= 8, f"{name} is {view.dtype}, whose elements share bytes")
    require(sum(len(a.blocks) for a in view.axes) <= 1, f"{name} has several blocks: {desc.tag}")
    found = [i for i, axis in enumerate(view.axes) if axis.digits and axis.digits[-1].stride == 1]
    require(found, f"no axis of {name} is contiguous: its strides are {desc.strides}")
    return found[0]


def transposed_axes(problem: ReorderProblem) -> tuple[int, int]:
    x, y = innermost_axis(problem.src), innermost_axis(problem.dst)
    require(x != y, f"axis {x} is innermost in both src and dst")
    return x, y


@attrs.frozen
class _Side:
    """One axis of the tile, and the vectors along it."""

    size: int
    width: int


def transpose_launch(
    problem: ReorderProblem, facts: DeviceFacts, starts: Dims, ends: Dims
) -> Launch:
    """Fills dst from `starts` up to `ends`: with src, and with zeros past its end."""
    src, dst = problem.src, _with_padding(problem.dst)
    x, y = transposed_axes(problem)
    side = _square_side(problem) if facts.kind == "cpu" else None
    width_x = side or _width(_with_padding(src), x, src.axes[x].padded)
    width_y = side or _width(dst, y, 0)
    lengths = ends[x] - starts[x], ends[y] - starts[y] // width_y * width_y
    along_x, along_y = _tile(problem, facts, (x, y), lengths, (width_x, width_y))

    source = Source(problem, facts)

    def size(field: str, value: int) -> str:
        return f"((offset_t){source.size(field, value)})"

    sizes = {
        "tile_y": ceil_div(lengths[1], along_y.size),
        "tile_x": ceil_div(lengths[0], along_x.size),
    }
    sizes |= {f"i{a}": src.extents[a] for a in reversed(range(len(starts))) if a not in (x, y)}
    groups = math.prod(sizes.values())
    firsts = [size(f"start{a}", start) if start else "0" for a, start in enumerate(starts)]
    extents = [size(f"extent{a}", extent) for a, extent in enumerate(src.extents)]
    in_src = [f"i{a}" for a in range(len(starts))]
    in_src[x], in_src[y] = "(x)", f"((y) - {firsts[y]})"
    in_dst = [f"({index} + {first})" for index, first in zip(in_src, firsts, strict=True)]
    in_dst[y] = "(y)"
    batch = [" * ".join([i, *extents[a + 1 : -2]]) for a, i in enumerate(in_src[:-2])]
    padding = [
        f"{in_src[a]} >= {extents[a]}" for a in (x, y) if ends[a] > starts[a] + src.extents[a]
    ]
    if not problem.copies_bits and (starts[y] % width_y or ends[y] % width_y):
        padding.append(f"(uidx){in_src[y]} >= {extents[y]}")

    strides = [
        source.size(f"step{a}", s) if s > 1 else str(s) for a, s in enumerate(dst.desc.strides)
    ]
    stored_x = size("stored_x", src.axes[x].padded)
    for macro, text in (
        ("SRC_AT", f"({source.offset('src', in_src)})"),
        ("DST_AT", f"({offset_expression(dst, in_dst, strides)})"),
        ("IN_SRC", f"((x) < {stored_x} && (uidx){in_src[y]} < {extents[y]})"),
        ("IS_PADDING", f"({' || '.join(padding) or 0})"),
        ("INDICES", ", ".join((" + ".join(batch) or "0", *in_src[-2:]))),
    ):
        source.code(f"#define {macro}(x, y) {text}")
    counts = {name: size(f"{name}_count", count) for name, count in sizes.items()}
    source.code(f"#define DECLARE_INDICES(group) {unravel('group', counts)}")

    source.define(
        COPIES_BITS=problem.copies_bits,
        offset_t="int" if groups <= MAX_INDEX else "long",
        uoffset_t="uint" if groups <= MAX_INDEX else "ulong",
        TILE_X=along_x.size,
        TILE_Y=along_y.size,
        WIDTH_X=width_x,
        WIDTH_Y=width_y,
        X_END=size("x_end", lengths[0]),
        Y_START=firsts[y],
        Y_END=size("y_end", ends[y]),
    )
    if side:
        source.define(src_row=f"{storage_type(src.dtype)}{side}", LOG2_SIDE=side.bit_length() - 1)
        entry, group = "transpose_squares", 1
    else:
        entry, group = "transpose", _define_local_tile(source, problem, facts, along_x, along_y)
    return source.launch(
        f"gpu/generic/reorder/{entry}.cl", entry, lambda _: ((groups * group,), (group,))
    )


def _square_side(problem: ReorderProblem) -> int | None:
    """The largest that cuts through no block, if that is worth a vector."""
    blocks = (b.size for view in (problem.src, problem.dst) for a in view.axes for b in a.blocks)
    side = math.gcd(16, _SQUARE_BYTES * 8 // problem.src.dtype.bits, *blocks)
    return side if side >= 4 else None


def _define_local_tile(
    source: Source[ReorderProblem],
    problem: ReorderProblem,
    facts: DeviceFacts,
    along_x: _Side,
    along_y: _Side,
) -> int:
    """Defines what transpose.cl alone needs, and returns the size of a work-group."""
    src_bytes = problem.src.dtype.bits // 8
    loads = along_x.size * along_y.size // along_x.width
    group = 1 << min(_GROUP, facts.max_work_group, loads).bit_length() - 1
    bands = along_y.size // along_y.width
    skew_bytes = max(4, src_bytes, _LINE_BYTES // bands) % _LINE_BYTES
    source.define(
        src_access=_ACCESS_TYPES[along_x.width * problem.src.dtype.bits],
        dst_access=_ACCESS_TYPES[along_y.width * problem.dst.dtype.bits],
        GROUP=group,
        LOADS=min(_LOADS, loads // group),
        SKEW=skew_bytes // src_bytes,
        LOCAL_ALIGNMENT=math.gcd(skew_bytes, along_x.width * src_bytes),
    )
    return group


def _with_padding(view: View) -> View:
    """The view of the padding too: along an extent of 1, it alone makes the offset vary."""
    desc = with_axes(view.desc, [axis._replace(extent=axis.padded) for axis in view.axes])
    return attrs.evolve(view, desc=desc, extents=desc.dims)


def _width(view: View, axis: int, extent: int) -> int:
    """The widest aligned vector along `axis` that divides `extent`."""
    width = VECTOR_BITS // view.dtype.bits
    while width > 1 and (extent % width or not view.is_aligned(axis, width)):
        width //= 2
    return width


def _tile(
    problem: ReorderProblem,
    facts: DeviceFacts,
    axes: tuple[int, int],
    lengths: tuple[int, int],
    widths: tuple[int, int],
) -> tuple[_Side, _Side]:
    """Doubles the side that covers fewer bytes, while it is shorter than its axis or block."""
    views = (problem.src, problem.dst)
    limits = [
        min((length, *(block.size for block in view.axes[axis].blocks)))
        for view, axis, length in zip(views, axes, lengths, strict=True)
    ]
    budget = min(_TILE_BYTES, facts.local_memory // 4) * 8 // problem.src.dtype.bits
    sizes = list(widths)
    while sizes[0] * sizes[1] < budget and (short := [s for s in (1, 0) if sizes[s] < limits[s]]):
        sizes[min(short, key=lambda side: sizes[side] * views[side].dtype.bits)] *= 2
    return _Side(sizes[0], widths[0]), _Side(sizes[1], widths[1])
