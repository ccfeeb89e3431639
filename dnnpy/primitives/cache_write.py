"""The write of new tokens into the KV cache that attention reads."""

import attrs

from .._codegen.view import View
from .._core.dtypes import DType
from .._core.errors import InvalidArguments, Unimplemented
from .._core.extents import RUNTIME, Dims, format_dims
from .._core.frozen_map import FrozenMap
from .._core.memory_desc import MemoryDesc
from .._runtime.engine import Engine
from ..attrs.attr import Attr
from ..attrs.choices import as_flag
from ..gpu.generic.elementwise.cache_write import CACHE_WRITE, CacheWriteProblem
from .base import layouts
from .base.descriptor import Descriptor, Work
from .base.layouts import Views
from .base.side_views import Descs, side_views
from .rope import table_views

_HEADS = ("query", "key", "value", "key_cache", "value_cache")
_INDICES = {"kv_lengths": 1, "query_offsets": 1, "block_table": 2}
_SLOT_AXIS, _PER_TOKEN = 0b0100, 0b0111


class CacheWriteDesc(Descriptor):
    """Copies `key` and `value`, [B, Hkv, S, D], to the ends of their sequences in the caches.

    The caches, `kv_lengths`, `query_offsets`, `block_table` and the scales in `attr` are those of
    the AttentionDesc that follows, so the lengths include the new tokens. A token whose position or
    page is out of range is not written. Scales per token are outputs.

    With RopeDesc's `cos` and `sin`, keys are turned on the way, and `query` in place.
    """

    _kind = "cache_write"
    _prop_kind = "forward_inference"

    def __init__(
        self,
        engine: Engine,
        key: MemoryDesc,
        value: MemoryDesc,
        key_cache: MemoryDesc,
        value_cache: MemoryDesc,
        kv_lengths: MemoryDesc,
        attr: Attr | None = None,
        *,
        query_offsets: MemoryDesc | None = None,
        block_table: MemoryDesc | None = None,
        query: MemoryDesc | None = None,
        cos: MemoryDesc | None = None,
        sin: MemoryDesc | None = None,
        interleaved: bool = False,
        impl: str | None = None,
    ) -> None:
        self._interleaved = as_flag("interleaved", interleaved)
        descs = {"key": key, "value": value, "key_cache": key_cache, "value_cache": value_cache}
        descs["kv_lengths"] = kv_lengths
        optional = {"query_offsets": query_offsets, "block_table": block_table}
        optional |= {"query": query, "cos": cos, "sin": sin}
        descs |= {name: desc for name, desc in optional.items() if desc is not None}
        super().__init__(engine, descs, attr, impl, self._interleaved)

    def _views(self, descs: Descs) -> dict[str, View]:
        _check_each(descs)
        for name, dims in _wanted_dims(descs).items():
            if name in descs and descs[name].dims != dims:
                given = ", ".join(f"{other} {descs[other].dims}" for other in self._given)
                raise InvalidArguments(f"{name} must have dims {dims}, to agree with: {given}")
        views = {}
        for name in self._given:
            is_output = name in ("query", "key_cache", "value_cache")
            views[name] = View.of(name, layouts.laid_out_like(descs[name], ()), written=is_output)
        if descs.keys() & {"query", "cos", "sin"}:
            if not descs.keys() >= {"cos", "sin"}:
                raise InvalidArguments("the rotary embedding of key and query needs cos and sin")
            views |= table_views(descs, "key")
            if descs["cos"].dims[1] == RUNTIME:
                raise Unimplemented("the pairs of cos and sin cannot be RUNTIME")
        return views | self._scale_views(views, descs)

    def _scale_views(self, views: Views, descs: Descs) -> dict[str, View]:
        attr = self.attr
        if attr.zero_points or attr.post_ops or attr.dropout or attr.rounding:
            raise Unimplemented("a cache write takes no zero points, post-ops, dropout or rounding")
        caches = {name: views[f"{name}_cache"] for name in ("key", "value")}
        scales = side_views(attr, caches, descs, caches, dst="key")
        for name, quant in attr.scales.items():
            view = scales[f"{name}_scales"]
            view = attrs.evolve(view, desc=layouts.laid_out_like(view.desc, ()))
            if quant.mask & _SLOT_AXIS:
                is_plain = quant.mask == _PER_TOKEN and set(view.groups) == {1}
                if not is_plain or view.dtype.bits < 16 or caches[name].dtype.bits != 8:
                    raise Unimplemented(
                        f"scales[{name!r}] is {quant}: scales that vary by token need "
                        "axes=[0, 1, 2], no groups, a type of 16 bits or more, and an 8-bit cache"
                    )
                view = attrs.evolve(view, written=True, takes_number=False)
            scales[f"{name}_scales"] = view
        return scales

    def _work(self, views: Views) -> Work:
        problem = CacheWriteProblem(views=FrozenMap(views), interleaved=self._interleaved)
        return [(CACHE_WRITE, problem)]

    def _problem_text(self, descs: Descs) -> tuple[str, str]:
        dims = ":".join(format_dims(descs[name].dims) for name in ("key", "key_cache"))
        return f"interleaved:{int(self._interleaved)}" if "cos" in descs else "", dims


def _check_each(descs: Descs) -> None:
    for name, desc in descs.items():
        if name in _INDICES and (desc.dtype, len(desc.dims)) != (DType.s32, _INDICES[name]):
            raise InvalidArguments(f"{name} is {desc}, but must be s32 of rank {_INDICES[name]}")
        if name in _HEADS:
            if len(desc.dims) != 4 or 0 in desc.dims[1::2]:
                raise InvalidArguments(f"{name} is {desc}, but must be [B, H, S, D], H and D not 0")
            if RUNTIME in desc.dims[1::2]:
                raise Unimplemented(f"{name} is {desc}: heads and head size cannot be RUNTIME")
            if desc.dtype.bits < 8 or desc.dtype == DType.s64:
                raise Unimplemented(f"{name} is {desc.dtype}, which a cache write does not take")


def _wanted_dims(descs: Descs) -> dict[str, Dims]:
    """What follows from key, kv_lengths, and each tensor's own free extents."""
    (sequences,) = descs["kv_lengths"].dims
    _, heads, tokens, size = descs["key"].dims
    value_size, (pages, _, slots, _) = descs["value"].dims[3], descs["key_cache"].dims
    batch = 1 if "query_offsets" in descs else sequences
    pages = pages if "block_table" in descs else sequences
    return {
        "key": (batch, heads, tokens, size),
        "value": (batch, heads, tokens, value_size),
        "query": (batch, descs.get("query", descs["key"]).dims[1], tokens, size),
        "key_cache": (pages, heads, slots, size),
        "value_cache": (pages, heads, slots, value_size),
        "query_offsets": (RUNTIME if sequences == RUNTIME else sequences + 1,),
        "block_table": (sequences, descs.get("block_table", descs["key"]).dims[1]),
    }
