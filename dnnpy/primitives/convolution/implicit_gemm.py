"""A convolution's views as a gemm's.

    batch  the groups            M  the images and their outputs
    N      a group's outputs     K  the taps and, innermost, a group's input channels

The views come with src and dst as [N, C, spatial..], and weights as [G, OC, IC, spatial..].
"""

import math
from collections.abc import Mapping

import attrs

from ..._codegen.patches import Patches
from ..._codegen.view import View
from ..._core.axes import UNIT, Axis
from ..._core.extents import product
from ..._core.memory_desc import MemoryDesc, layout_of, with_axes
from ..._core.tags import Block
from ..base.layouts import transposed
from ..fc.features import joined, parted, split_axis


def gemm_views(views: Mapping[str, View], patches: Patches) -> dict[str, View]:
    """Raises LayoutError or Unimplemented where a layout cannot be read so."""
    groups, window = views["weights"].extents[0], patches.window
    is_pointwise = {*window.kernel, *window.strides} == {1} and patches.inputs == patches.outputs
    result = {}
    for name, view in views.items():
        if name.startswith("weights"):
            result[name] = _filters(view)
        elif name.startswith("src") and (patches.has_gaps or not is_pointwise):
            result[name] = _patches(name, view, patches, groups)
        else:
            result[name] = _pixels(view, groups)
    return result


def weights_desc(resolved: MemoryDesc, dims: tuple[int, ...]) -> MemoryDesc:
    """Undoes `_filters`, for weights of `dims` to which a kernel has given a layout."""
    groups, depth, outputs = layout_of(resolved).axes
    return parted(with_axes(resolved, (groups, outputs, depth)), dims, _taps_first(len(dims)))


def _taps_first(rank: int) -> tuple[int, ...]:
    return (*range(3, rank), 2)


def _filters(view: View) -> View:
    return transposed({"": joined(view, _taps_first(len(view.extents)))}, (0, 2, 1))[""]


def _pixels(view: View, groups: int) -> View:
    rank = len(view.extents)
    flat = joined(transposed({"": view}, (0, *range(2, rank), 1))[""], tuple(range(rank - 1)))
    (rows, channels), count = flat.axes, flat.extents[1] // groups
    outer, inner = split_axis(channels, groups, count) if flat.varies(1) else (UNIT, UNIT)
    if groups == 1:
        inner = channels  # With its padding.
    return attrs.evolve(
        flat,
        desc=with_axes(flat.desc, (outer, rows, inner)),
        extents=(groups, flat.extents[0], count),
        groups=(1, flat.groups[0], 1),
    )


def _patches(name: str, view: View, patches: Patches, groups: int) -> View:
    """Its descriptor tells kernels only what varies, what is contiguous and what is aligned."""
    rows = product((view.extents[0], *patches.outputs))
    taps, channels = math.prod(patches.window.kernel), patches.channels
    extents = groups, rows, taps * channels
    if not view.varies(1) and name != "src" and (name == "src_scales" or not patches.has_gaps):
        return attrs.evolve(
            view, desc=with_axes(view.desc, [UNIT] * 3), extents=extents, groups=(1,) * 3
        )

    # A zero point is 0 wherever src is, so one that all channels share still changes with the tap.
    group = 1 if view.varies(1) or name == "src" else channels
    size, stride = view.axes[1].digits[-1] if view.varies(1) else (1, 1)
    run = math.gcd(size, channels) if stride == 1 else 1
    others = [digit.stride for axis in view.axes if axis.extent != 1 for digit in axis.digits]
    if view.varies(1):
        others.remove(stride)
    step, depth = math.gcd(*others, run), extents[2] // group
    axes = (
        Axis(groups, groups, step),
        Axis(rows, rows, step, (Block(1, step),)),
        Axis(depth, depth, step, (Block(run, 1),)),
    )
    return attrs.evolve(
        view,
        desc=with_axes(view.desc, axes),
        extents=extents,
        groups=(1, 1, group),
        patches=(patches, view),
    )
