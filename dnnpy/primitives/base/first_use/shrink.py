"""A small problem with a large one's types, groups, layouts, post-ops and RUNTIME values.

Extents keep their remainders and strides their alignment, so a kernel takes the same paths.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import attrs

from ...._codegen.attention_problem import AttentionProblem
from ...._codegen.concat_problem import ConcatProblem
from ...._codegen.problem import GemmProblem, Problem
from ...._codegen.view import TEMPORARY_PREFIX, View
from ...._core.axes import Axis
from ...._core.extents import RUNTIME, Dims, ceil_div, round_up
from ...._core.frozen_map import FrozenMap
from ...._core.memory_desc import with_axes
from ...._core.tags import Block, block_size
from ....gpu.generic.convolution.direct import ConvolutionProblem
from ....gpu.generic.elementwise.cache_write import CacheWriteProblem
from ....gpu.generic.elementwise.indexed import IndexedProblem
from ....gpu.generic.elementwise.rope import RopeProblem
from ....gpu.generic.reduction.problems import GroupNormProblem, ReducingProblem
from ....gpu.generic.rows.rows import RowProblem
from ....gpu.generic.rows.top_k import TopKProblem
from ....gpu.generic.spatial.spatial import PoolingProblem, SpatialProblem

Extents = dict[str, Dims]
"""By the name of each view."""

_ALIGNMENT = 32
"""So many elements of any type are a multiple of 16 bytes."""
_FEW_ROWS, _MANY_ROWS, _FEW_QUERIES = 128, 256, 16
_LONG_ROW = 8192


class Unchecked(Exception):
    """Why a kernel can be judged neither right nor wrong."""


class Small(NamedTuple):
    compiled: Problem
    """With RUNTIME wherever the large problem has it."""
    actual: Problem


def shrunk(problem: Problem, growth: int = 1, rows: int | None = None) -> Small:
    """`growth` widens it, for a kernel that refuses the smallest. `rows` is for a gemm's M."""
    if isinstance(problem, ConvolutionProblem) or any(v.patches for v in problem.views.values()):
        extents = _one_image(problem)
    elif isinstance(problem, GemmProblem):
        problem = attrs.evolve(problem, rows_hint=rows or problem.rows_hint)
        extents = _gemm(problem, growth, rows or problem.rows)
    elif isinstance(problem, AttentionProblem | CacheWriteProblem):
        extents = _attention(problem, growth)
        keys = extents["key"][2] * extents.get("block_table", (1, 1))[1]
        if isinstance(problem, AttentionProblem) and problem.window:
            problem = attrs.evolve(problem, window=min(problem.window, max(1, keys * 2 // 3)))
    elif isinstance(problem, ConcatProblem):
        problem, extents = _concat(problem, growth)
    elif isinstance(problem, ReducingProblem):
        extents = _reducing(problem)
    elif isinstance(problem, SpatialProblem):
        extents = _spatial(problem)
    else:
        extents = _same_shapes(problem, growth)
    actual = {name: _resized(view, extents[name]) for name, view in problem.views.items()}
    compiled = {name: _with_runtime(view, problem.views[name]) for name, view in actual.items()}
    return Small(problem.with_views(compiled), problem.with_views(actual))


def _one_image(problem: Problem) -> Extents:
    """A convolution's sizes are compiled into its reads of src, so only its batch shrinks."""
    patches = problem.views["src"].patches

    def extents(name: str, old: Dims) -> Dims:
        if name.startswith("weights"):
            return old
        return (old[0], math.prod(patches[0].outputs), old[2]) if patches else (1, *old[1:])

    return {name: extents(name, view.extents) for name, view in problem.views.items()}


def _like(extent: int, least: int, unit: int = 1) -> int:
    """About `least`, with the same remainder by `unit`. A known extent never grows."""
    whole = round_up(least, unit)
    return whole if extent == RUNTIME else min(extent, whole + extent % unit)


def _unit(views: Iterable[View], axis: int) -> int:
    """A whole number of every group and block along `axis`."""
    varying = [view for view in views if len(view.extents) >= -axis and view.varies(axis)]
    return math.lcm(*(view.groups[axis] * block_size(view.axes[axis].blocks) for view in varying))


def _along(extent: int, views: Iterable[View], axis: int, least: int, unit: int = 1) -> int:
    whole = _unit(views, axis)
    return _like(extent, max(least, 2 * whole), whole if whole > least else math.lcm(unit, whole))


def _gemm(problem: GemmProblem, growth: int, rows: int) -> Extents:
    views = problem.views
    for name in views.keys() - {"offsets"}:
        if len(views[name].extents) != len(problem.dst.extents):
            raise Unchecked(f"there is no rule for a smaller {name}")
    sources = [view for name, view in views.items() if name.startswith("src")]
    weights = [view for name, view in views.items() if name.startswith("weights")]
    k_unit = math.lcm(_unit(sources, -1), _unit(weights, -2))
    k = _like(problem.k, max(512 * growth, 2 * k_unit), math.lcm(128, k_unit))
    n = _along(problem.n, weights, -1, 256 * math.isqrt(growth), 128)
    m = rows - (problem.m == RUNTIME and rows > 1)  # Most calls end in a partial tile.
    if m > _FEW_ROWS:  # Aligned alike, but of few sizes, since each needs a check.
        m = min(m - m % _ALIGNMENT, _MANY_ROWS) + math.gcd(m, _ALIGNMENT) % _ALIGNMENT
    batch = tuple(_like(extent, 2) for extent in problem.dst.extents[:-2])

    def extents(name: str, view: View) -> Dims:
        if name.startswith("src"):
            return (*batch, m, k)
        if name.startswith("weights"):
            return (*batch, k, n)
        if name == "offsets":
            return batch
        if len(view.extents) != len(problem.dst.extents):
            return view.extents
        is_halved = name != "bias" and problem.n != problem.dst.extents[-1]
        return (*batch, m, n // 2 if is_halved else n)

    return {name: extents(name, view) for name, view in views.items()}


def _attention(problem: AttentionProblem | CacheWriteProblem, growth: int) -> Extents:
    views = problem.views
    is_write = isinstance(problem, CacheWriteProblem)
    cache, table = views["key_cache" if is_write else "key"], views.get("block_table")
    is_ragged = "query_offsets" in views
    pages, kv_heads, slots, _ = cache.extents
    queries, group = problem.m, problem.dst.extents[1] // kv_heads
    if isinstance(problem, AttentionProblem) and queries == RUNTIME:
        queries = problem.queries_hint * (2 if is_ragged else 1)
    # The reference is slow on many queries, so those get fewer heads, sequences and keys.
    is_prompt = queries > _FEW_QUERIES
    queries = _like(queries, max(32, 128 // group) * growth, 16)
    sequences = _like((table or cache).extents[0], 1 if is_prompt and not is_ragged else 2)
    heads = _like(kv_heads, 1 if is_prompt and group > 1 else 2)
    least = (192 if is_prompt else 512) * growth
    if table:
        slots = 16 if slots == RUNTIME else slots
        width = _like(table.extents[1], max(2, ceil_div(least, slots)))
        pages = _like(pages, sequences * width)
    else:
        pages, width, slots = sequences, 1, _like(slots, least, 16)

    def extents(name: str, view: View) -> Dims:
        old = view.extents
        match name:
            case "kv_lengths":
                return (sequences,)
            case "query_offsets":
                return (sequences + 1,)
            case "block_table":
                return sequences, width
            case "cos" | "sin":
                return _like(old[0], width * slots), old[1]
            case "sinks":
                return tuple(ceil_div(extent * heads, kv_heads) for extent in old)
            case "mask":
                return sequences, group * heads, queries, width * slots
        if name.startswith(("key_", "value_") if is_write else ("key", "value")):
            return pages, heads, slots, old[3]
        return (1 if is_ragged else sequences, old[1] * heads // kv_heads, queries, *old[3:])

    return {name: extents(name, view) for name, view in views.items()}


def _concat(problem: ConcatProblem, growth: int) -> tuple[ConcatProblem, Extents]:
    axis, shape = problem.axis, _shape(problem, problem.dst, growth)
    unit = math.lcm(_ALIGNMENT, _unit(problem.views.values(), axis - len(shape)))
    lengths, starts, old_end, end = {}, {}, 0, 0
    has_gaps = not problem.features  # Sources in place leave them, and need known sizes.
    for name, start in problem.starts.items():
        starts[name] = end + (_like(start - old_end, unit, unit) if has_gaps else 0)
        lengths[name] = _like(problem.extent(name), 2 * unit * growth, unit)
        old_end, end = start + problem.extent(name), starts[name] + lengths[name]
    lengths["dst"] = end + (_like(problem.extent("dst") - old_end, unit, unit) if has_gaps else 0)
    extents = {
        name: (*shape[:axis], lengths[name.removesuffix("_scales")], *shape[axis + 1 :])
        for name in problem.views
    }
    return attrs.evolve(problem, starts=FrozenMap(starts)), extents


def _reducing(problem: ReducingProblem) -> Extents:
    """The axis of the most steps stays long enough to be split."""
    large, views = problem.src.extents, problem.views.values()
    rank = len(large)
    shape = [_along(extent, views, axis - rank, 2) for axis, extent in enumerate(large)]
    shape[-1] = _along(large[-1], views, -1, 4 * _LONG_ROW if problem.along_rows else 64, 32)
    if isinstance(problem, GroupNormProblem):
        axis, size = 1 if problem.along_rows else rank - 1, problem.group_channels
        shape[axis] = _along(large[axis], views, axis - rank, 2 * size, math.lcm(8, size))
    if problem.kept < rank - 1:
        least = max(2, 4 * _LONG_ROW // shape[-1] // (1 + 3 * problem.along_rows))
        shape[-2] = _along(large[-2], views, -2, least)
    reduced = range(problem.kept, rank - (not problem.along_rows))
    results = tuple(1 if axis in reduced else extent for axis, extent in enumerate(shape))
    return {
        name: tuple(shape) if view.extents == large else results
        for name, view in problem.views.items()
    }


def _spatial(problem: SpatialProblem) -> Extents:
    src, dst = {}, {}
    for axis, letter in enumerate(problem.letters, -len(problem.letters)):
        least, unit = (32, 16) if axis == -1 else (2 if letter in "nc" else 5, 1)
        before, after = problem.extent("src", letter), problem.extent("dst", letter)
        dst[letter] = _along(after, problem.views.values(), axis, least, unit)
        src[letter] = dst[letter]
        if letter in "nc" or (before == after and not isinstance(problem, PoolingProblem)):
            continue
        if isinstance(problem, PoolingProblem):
            place, window = "dhw".index(letter) - 3, problem.window
            if after == RUNTIME:
                before, after = (window.kernel[place] - 1) * window.dilation[place] + 1, 1
            src[letter] = before + (dst[letter] - after) * window.strides[place]
            if src[letter] < 1:  # The windows that are left would see only padding.
                src[letter], dst[letter] = before, after
        else:
            is_known = RUNTIME not in (before, after)  # Some ratios have a path of their own.
            src[letter] = (
                ceil_div(dst[letter] * before, after) if is_known else dst[letter] * 3 // 4 + 1
            )
    return {name: tuple((src if name == "src" else dst).values()) for name in problem.views}


def _same_shapes(problem: Problem, growth: int) -> Extents:
    """The views follow one of them, but for the few axes that are their own."""
    views = problem.views
    walked = problem.walked if isinstance(problem, IndexedProblem) else "src"
    shape = _shape(problem, views.get(walked, problem.dst), growth)
    extents = {name: shape[len(shape) - len(view.extents) :] for name, view in views.items()}
    if isinstance(problem, TopKProblem):
        k = min(8, shape[-1]) if problem.k == RUNTIME else problem.k
        extents = dict.fromkeys(views, (*shape[:-1], k))
        extents["src"] = (*shape[:-1], max(shape[-1], k))
    elif isinstance(problem, IndexedProblem):
        indexed = list(shape)
        indexed[problem.axis] = _like(views[problem.indexed].extents[problem.axis], 2 * max(shape))
        extents |= {problem.indexed: tuple(indexed), "indices": (shape[problem.axis],)}
    elif isinstance(problem, RopeProblem):
        pairs = shape[-1] // 2 if problem.pairs == RUNTIME else problem.pairs
        extents = dict.fromkeys(views, (*shape[:-1], max(shape[-1], 2 * pairs)))
        table = (_like(views["cos"].extents[0], math.prod(shape[:-1])), pairs)
        extents |= {"cos": table, "sin": table}
        if "positions" in views:
            is_list = len(views["positions"].extents) == 1
            extents["positions"] = (shape[problem.token_axis],) if is_list else (*shape[:-1], 1)
    else:
        large = views.get("src", problem.dst).extents
        for name, view in views.items():
            if view.extents != large[len(large) - len(view.extents) :]:
                raise Unchecked(f"there is no rule for a smaller {name}")
    return extents


def _shape(problem: Problem, leader: View, growth: int) -> Dims:
    rank = len(leader.extents)
    views = [view for view in problem.views.values() if len(view.extents) == rank]
    # A row's length decides how a work-group shares it.
    has_rows = isinstance(problem, RowProblem | TopKProblem)

    def size(axis: int) -> tuple[int, int]:
        if axis == -1:
            return _LONG_ROW if has_rows else 256, 128
        if any(view.is_contiguous(axis, 1) for view in views):
            return 64, _ALIGNMENT
        return (16, 16) if axis == -2 and not has_rows else (2, 2)

    sizes = {axis: size(axis) for axis in range(-rank, 0)}
    return tuple(
        _along(leader.extents[axis], views, axis, least * growth, unit)
        for axis, (least, unit) in sizes.items()
    )


def _resized(view: View, extents: Dims) -> View:
    """The digits of its layout keep their order, and a gap between two stays a gap."""
    if view.patches:
        patches, images = view.patches
        view = attrs.evolve(view, patches=(patches, _resized(images, (1, *images.extents[1:]))))
    dims = [
        1 if dim == 1 else ceil_div(extent, group)
        for dim, extent, group in zip(view.desc.dims, extents, view.groups, strict=True)
    ]
    old = [(Block(_steps(a.padded, a), a.stride), *a.blocks) for a in view.axes]
    new = [
        [Block(_steps(dim, a), a.stride), *a.blocks] for dim, a in zip(dims, view.axes, strict=True)
    ]
    places = [(axis, place) for axis in range(len(old)) for place in range(len(old[axis]))]

    def order(index: tuple[int, int]) -> tuple[float, bool, int]:
        size, stride = old[index[0]][index[1]]
        return math.inf if stride == RUNTIME else stride, size != 1, -index[0]

    old_filled = filled = 1
    for axis, place in sorted(places, key=order):
        old_size, old_stride = old[axis][place]
        if old_stride == 0:
            continue
        if old_stride == RUNTIME:
            stride = round_up(filled, _ALIGNMENT) if filled > 1 else 1
        elif old_stride == old_filled:
            stride = filled
        else:
            stride = filled + ((old_stride - filled) % _ALIGNMENT or _ALIGNMENT)
        size = new[axis][place].size
        new[axis][place] = Block(size, stride)
        if old_size != 1:
            old_filled, filled = old_size * old_stride, size * stride
    axes = [
        Axis(dim, outer.size * block_size(tuple(blocks)), outer.stride, tuple(blocks))
        for dim, (outer, *blocks) in zip(dims, new, strict=True)
    ]
    return attrs.evolve(
        view,
        argument=view.argument.replace(TEMPORARY_PREFIX, "checked_"),
        desc=with_axes(view.desc, axes, offset0=0 if view.aligned else 1),
        extents=extents,
    )


def _steps(extent: int, axis: Axis) -> int:
    return ceil_div(extent, block_size(axis.blocks))


def _with_runtime(view: View, model: View) -> View:
    def masked(values: Iterable[int], models: Iterable[int]) -> Dims:
        pairs = zip(values, models, strict=True)
        return tuple(RUNTIME if theirs == RUNTIME else own for own, theirs in pairs)

    axes = []
    for own, theirs in zip(view.axes, model.axes, strict=True):
        extent, padded, stride = masked(own[:3], theirs[:3])
        axes.append(Axis(extent, padded, stride, own.blocks))
    extents = masked(view.extents, model.extents)
    return attrs.evolve(view, desc=with_axes(view.desc, axes), extents=extents)
