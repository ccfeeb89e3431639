"""The plain values that kernels are asked about."""

import math
from collections.abc import Mapping
from typing import ClassVar, Self

import attrs

from .._core.dtypes import DType
from .._core.extents import RUNTIME, Dims, ceil_div, product
from .._core.frozen_map import FrozenMap
from .._core.memory_desc import MemoryDesc, layout_of, with_dtype
from ..attrs.post_ops import PostOp, glu_of
from .view import View

MAX_INDEX = 2**31 - 2**20
"""Indices are 32-bit up to here, which leaves room to round up to a tile. Offsets are 64-bit."""

ROW_BUCKETS = (1, 4, 8, 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 4096)
"""A RUNTIME M is dispatched once for each of these; a call takes the first that covers it.
Tuning files name them, so none may go. One whose tile is new adds a program to every layer."""

_SMALL_MATRIX = 2**18
"""Plain weights up to this size, with an odd extent, are likely another layer's results."""

SUPER_SCALES, MINS, CODEBOOK = "super-scales", "mins", "a codebook"
BLOCK_FEATURES = frozenset((SUPER_SCALES, MINS, CODEBOOK))
"""What a gemm's weights may have beyond a scale and a zero point; see include/dequantize.h."""
PATCHES = "a convolution's patches"
RAGGED, RAGGED_K = "groups of rows", "groups along K"


@attrs.frozen(cache_hash=True, kw_only=True)
class Problem:
    """Views by name, with one called `dst`. Kernels see its axes as (batch, m, n).

    The epilogue is whatever the views and `post_ops` call for: bias, dropout, post-ops, dst scale
    and zero point, and stochastic rounding.
    """

    kind: ClassVar[str]
    writes_nibbles: ClassVar[bool] = False
    """Whether its kernels can store a 4-bit dst. Otherwise they get an f32 one to be packed."""

    views: FrozenMap[View]
    post_ops: tuple[PostOp, ...] = ()
    dst_mode: str = "static"

    @property
    def dst(self) -> View:
        return self.views["dst"]

    @property
    def batch(self) -> int:
        return product(self.dst.extents[:-2])

    @property
    def m(self) -> int:
        return (1, 1, *self.dst.extents)[-2]

    @property
    def n(self) -> int:
        """The columns that reach the epilogue. A Glu leaves dst half of them."""
        columns = (1, *self.dst.extents)[-1]
        return product((columns, 2)) if glu_of(self.post_ops) else columns

    @property
    def is_empty(self) -> bool:
        return 0 in self.dst.extents

    @property
    def has_zero_extent(self) -> bool:
        return any(0 in view.extents for view in self.views.values())

    @property
    def is_huge(self) -> bool:
        extents = (self.batch, *(e for view in self.views.values() for e in view.extents))
        return max(extents) > MAX_INDEX

    @property
    def uses_f64(self) -> bool:
        return any(view.dtype == DType.f64 for view in self.views.values())

    @property
    def has_epilogue(self) -> bool:
        """Whether anything but the conversion to dst's type follows the main computation."""
        steps = ("bias", "dropout_probability", "dst_scales", "dst_zero_points", "rounding_seed")
        return bool(self.post_ops) or any(name in self.views for name in steps)

    @property
    def features(self) -> frozenset[str]:
        """What a kernel would overlook unless it was written for it, in words."""
        return frozenset()

    def row_tiles(self, height: int, alignment: int = 1) -> int:
        """Over all batches. With `offsets`, the most that any values of them give."""
        if "offsets" not in self.views:
            return self.batch * ceil_div(self.m, height)
        return (self.m + min(self.batch, self.m) * (height - 1 + alignment - 1)) // height

    def mergeable_axes(self) -> Dims:
        """Each axis that may merge with the next, if the views allow it."""
        return tuple(range(len(self.dst.extents) - 1))

    def fixed_axes(self, name: str) -> Dims | None:
        """The axes of a view, from the end, whose sizes are always compiled in; see sharing.py.

        With None, problems of this kind share no programs.
        """
        return None

    def skips_axis(self, name: str, axis: int) -> bool:
        """Whether view `name` has an axis of its own where the problem has `axis`."""
        return False

    def merged(self, axis: int, views: Mapping[str, View]) -> Self:
        """The problem after `axis` merged with the next; the place to renumber axis fields."""
        return self.with_views(views)

    def with_views(self, views: Mapping[str, View]) -> Self:
        return attrs.evolve(self, views=FrozenMap(views))

    def with_layouts(self, layouts: Mapping[str, MemoryDesc]) -> Self:
        """Resolves each `any` to the layout given for its argument, or else to row-major."""
        views = dict(self.views)
        for name, view in self.views.items():
            if view.desc.is_any:
                desc = layouts.get(view.argument) or MemoryDesc(view.desc.dims, view.dtype)
                views[name] = attrs.evolve(view, desc=with_dtype(desc, view.dtype))
        return self.with_views(views)

    def variants(self) -> tuple[Self, ...]:
        """The problems to compile ahead, so that no ordinary call compiles."""
        return (self,)

    def admits(self, actual: Self) -> bool:
        """Whether the kernels compiled for this problem can run `actual`, which has no RUNTIME."""
        return (
            not (actual.has_zero_extent or actual.is_huge)
            and self.views.keys() == actual.views.keys()
            and all(view.admits(actual.views[name]) for name, view in self.views.items())
        )

    def variant_for(self, actual: Self) -> Self:
        return self.with_views(
            {name: view.aligned_like(actual.views[name]) for name, view in self.views.items()}
        )


@attrs.frozen(cache_hash=True, kw_only=True)
class ReorderProblem(Problem):
    """`dst = epilogue(src_scale * (src - src_zero_point))`, element by element."""

    kind = "reorder"
    writes_nibbles = True

    @property
    def src(self) -> View:
        return self.views["src"]

    @property
    def copies_bits(self) -> bool:
        return len(self.views) == 2 and self.src.dtype == self.dst.dtype and not self.post_ops

    def fixed_axes(self, name: str) -> Dims | None:
        return () if self.dst_mode == "static" else None


@attrs.frozen(cache_hash=True, kw_only=True)
class GemmProblem(Problem):
    """`dst[b, m, n] = epilogue(sum over k of src[b, m, k] * weights[b, k, n])`, dequantized.

    Views named `src*` run over (batch, M, K), `weights*` over (batch, K, N), the rest as dst.
    With `offsets`, each row is computed for one batch only, or, if `is_ragged_k`, each batch sums
    over a part of K; see include/row_tiles.h.
    """

    kind = "gemm"

    fpmath: str = "strict"
    accumulation: str = "strict"
    rows_hint: int = 1
    is_ragged_k: bool = False

    @property
    def src(self) -> View:
        return self.views["src"]

    @property
    def weights(self) -> View:
        return self.views["weights"]

    @property
    def k(self) -> int:
        return self.src.extents[-1]

    @property
    def rows(self) -> int:
        """M for choosing tiles. A kernel must still be right for every M."""
        if self.m == RUNTIME:
            return self.rows_hint
        if not self.is_ragged:
            return self.m
        mean = ceil_div(self.m, self.batch or 1)
        return min(self.m, mean + 2 * math.isqrt(mean))  # Few random groups are longer.

    @property
    def is_ragged(self) -> bool:
        return "offsets" in self.views and not self.is_ragged_k

    def row_tiles(self, height: int, alignment: int = 1) -> int:
        if self.is_ragged_k:
            return self.batch * ceil_div(self.m, height)
        return super().row_tiles(height, alignment)

    @property
    def features(self) -> frozenset[str]:
        ragged = [RAGGED] * self.is_ragged + [RAGGED_K] * self.is_ragged_k
        patches = [PATCHES] * (self.src.patches is not None)
        return super().features | self.block_features | frozenset(ragged + patches)

    @property
    def block_features(self) -> frozenset[str]:
        present = {
            SUPER_SCALES: "weights_super_scales" in self.views,
            MINS: "weights_mins" in self.views,
            CODEBOOK: bool(self.weights.codebook),
        }
        return frozenset(feature for feature, is_present in present.items() if is_present)

    @property
    def sums_integers(self) -> bool:
        if self.block_features:
            return False
        operands = ("src", "weights", "src_zero_points", "weights_zero_points")
        return all(self.views[name].dtype.is_integer for name in operands if name in self.views)

    @property
    def may_overflow_s32(self) -> bool:
        """Whether the integer products under one scale can add up to more than s32 holds.

        A zero point is taken to lie in its operand's range. A RUNTIME K is judged at the call.
        """

        def magnitude(name: str) -> int:
            dtype = self.views[name].dtype
            is_centred = dtype.startswith("s") and f"{name}_zero_points" not in self.views
            return 1 << (dtype.bits - 1) if is_centred else (1 << dtype.bits) - 1

        run = math.gcd(self.k_group("src_scales"), self.k_group("weights_scales")) or self.k
        return self.sums_integers and run * magnitude("src") * magnitude("weights") >= 2**31

    @property
    def stores_exact_sums(self) -> bool:
        """Whether the s32 sum is the result, which a trip through f32 would round."""
        is_scaled = "src_scales" in self.views or "weights_scales" in self.views
        return (
            self.sums_integers
            and self.dst.dtype == DType.s32
            and not (is_scaled or self.has_epilogue)
        )

    def k_group(self, name: str) -> int:
        """The group size along K of parameter `name`; 0 if it is absent or constant along K."""
        axis = -1 if name.startswith("src") else -2
        view = self.views.get(name)
        return view.groups[axis] if view and view.varies(axis) else 0

    @property
    def k_common_group(self) -> int:
        """The longest runs of K over which no parameter changes; 0 for all of K."""
        names = (name for name in self.views if name.startswith(("src_", "weights_")))
        return math.gcd(*map(self.k_group, names))

    def mergeable_axes(self) -> Dims:
        is_fixed = "offsets" in self.views or self.src.patches
        return () if is_fixed else tuple(range(len(self.dst.extents) - 2))

    def fixed_axes(self, name: str) -> Dims | None:
        """A layer's N and K are worth compiling in. In a product of activations, they change."""
        if self.features or self.k_common_group:
            return None
        weights = self.weights
        is_batched = any(map(weights.varies, range(len(weights.extents) - 2)))
        is_odd = (self.k % 32 or self.n % 32) and self.k * self.n <= _SMALL_MATRIX
        if (is_batched or is_odd) and not layout_of(weights.desc).is_blocked:
            return ()
        if not name.startswith("weights"):
            return (-1,)
        return tuple(range(-len(weights.extents), 0))

    def skips_axis(self, name: str, axis: int) -> bool:
        return name.startswith("weights") and axis == len(self.dst.extents) - 2

    def variants(self) -> tuple[Self, ...]:
        if self.m != RUNTIME:
            return (self,)
        return tuple(attrs.evolve(self, rows_hint=rows) for rows in ROW_BUCKETS)

    def admits(self, actual: Self) -> bool:
        return super().admits(actual) and (self.may_overflow_s32 or not actual.may_overflow_s32)

    def variant_for(self, actual: Self) -> Self:
        variant = super().variant_for(actual)
        if self.m != RUNTIME:
            return variant
        return attrs.evolve(variant, rows_hint=row_bucket(actual.rows))


def row_bucket(rows: int) -> int:
    return next((bucket for bucket in ROW_BUCKETS if rows <= bucket), ROW_BUCKETS[-1])
