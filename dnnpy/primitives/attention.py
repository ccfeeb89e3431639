"""Scaled dot-product attention."""

import math

from .. import cpu
from .._codegen.attention_problem import AttentionProblem
from .._codegen.view import View
from .._core.dtypes import DType
from .._core.errors import InvalidArguments, Unimplemented
from .._core.extents import RUNTIME, Dims, as_integer, format_dims, product
from .._core.memory_desc import MemoryDesc
from .._runtime.engine import Engine
from ..attrs.attr import Attr
from ..attrs.choices import as_flag, as_real, one_of
from ..gpu.generic.attention.decode import AttentionDecode
from ..gpu.generic.attention.ref import AttentionRef
from ..gpu.generic.attention.tiled import AttentionTiled
from ..gpu.intel.attention.xmx import AttentionXmx8, AttentionXmx16
from ..gpu.nvidia.attention.mma import Mma, MmaDecode, MmaLarge
from ..gpu.nvidia.attention.wgmma import Wgmma
from .base import layouts
from .base.descriptor import Descriptor, Work
from .base.layouts import Views
from .base.side_views import Descs, dst_mode

ATTENTION = (
    MmaDecode(),
    Wgmma(),
    MmaLarge(),
    Mma(),
    AttentionXmx16(),
    AttentionXmx8(),
    *cpu.ATTENTION,
    AttentionDecode(),
    AttentionTiled(),
    AttentionRef(),
)

_ALIGNMENTS = ("bottom_right", "top_left")
_INDEX_TENSORS = ("kv_lengths", "query_offsets", "block_table")
_SMALLEST, _LARGEST = 1e-30, 1e30


class AttentionDesc(Descriptor):
    """`dst = softmax(scale * query * key^T + mask) * value`, with dims [B, H, S, D].

    key and value may have fewer heads than query. `causal=True` gives the last query the last key's
    position, and `"top_left"` gives the first query the first key's. `window` counts the query's
    own position. `mask` is additive, or u8 with 1 = attend. A row that sees no key gives 0.

    Three s32 tensors are read on the device. `kv_lengths`, [B], counts each sequence's keys. With
    `query_offsets`, [B + 1], query and dst are [1, H, total, D]. With `block_table`, [B, pages],
    key and value are [all pages, Hkv, page size, D].
    """

    _kind = "sdpa"
    _prop_kind = "forward_inference"

    def __init__(
        self,
        engine: Engine,
        query: MemoryDesc,
        key: MemoryDesc,
        value: MemoryDesc,
        dst: MemoryDesc,
        attr: Attr | None = None,
        *,
        mask: MemoryDesc | None = None,
        scale: float | None = None,
        causal: bool | str = False,
        window: int | None = None,
        softcap: float | None = None,
        sinks: MemoryDesc | None = None,
        kv_lengths: MemoryDesc | None = None,
        query_offsets: MemoryDesc | None = None,
        block_table: MemoryDesc | None = None,
        lse: MemoryDesc | None = None,
        impl: str | None = None,
    ) -> None:
        self._alignment: str | None = None
        if isinstance(causal, str):
            self._alignment = one_of("causal", causal, _ALIGNMENTS)
        elif as_flag("causal", causal):
            self._alignment = "bottom_right"
        self._scale = None if scale is None else as_real("scale", scale)
        if self._scale and not _SMALLEST <= abs(self._scale) <= _LARGEST:
            raise InvalidArguments(f"scale={scale} must be 0, or from 1e-30 to 1e30 in magnitude")
        self._softcap = None if softcap is None else as_real("softcap", softcap)
        if self._softcap is not None and not _SMALLEST <= self._softcap <= _LARGEST:
            raise InvalidArguments(f"softcap={softcap} must be from 1e-30 to 1e30, or None")
        self._window = None if window is None else as_integer("window", window)
        if self._window is not None and not 1 <= self._window < 2**63:
            raise InvalidArguments(
                f"window={window} must be from 1 to 2^63 - 1, or None: it counts the query itself"
            )
        optional = {
            "mask": mask,
            "sinks": sinks,
            "kv_lengths": kv_lengths,
            "query_offsets": query_offsets,
            "block_table": block_table,
            "lse": lse,
        }
        descs = {"query": query, "key": key, "value": value, "dst": dst}
        descs |= {name: desc for name, desc in optional.items() if desc is not None}
        settings = (self._alignment, self._scale, self._softcap, self._window)
        super().__init__(engine, descs, attr, impl, settings)

    def _views(self, descs: Descs) -> dict[str, View]:
        if self.attr.dropout:
            raise Unimplemented("attention takes no dropout")
        if descs["dst"].dtype.bits < 8 or dst_mode(self.attr) != "static":
            raise Unimplemented("attention writes neither a 4-bit dst nor dynamic scales")
        _check_types(descs)
        _check_heads(descs)
        scores = _score_dims(descs)
        views = {
            name: View.of(
                name,
                layouts.laid_out_like(descs[name], [descs["query"]] if name == "dst" else []),
                scores if name == "mask" else None,
                written=name in ("dst", "lse"),
            )
            for name in self._given
        }
        return layouts.with_side_views(self.attr, views, descs, ("query", "key", "value", "dst"))

    def _work(self, views: Views) -> Work:
        problem = AttentionProblem(
            scale=1 / math.sqrt(views["query"].extents[3]) if self._scale is None else self._scale,
            causal=self._alignment is not None,
            top_left=self._alignment == "top_left",
            window=self._window,
            softcap=self._softcap,
            **layouts.problem_fields(self.attr, views),
        )
        return [(ATTENTION, problem)]

    def _problem_text(self, descs: Descs) -> tuple[str, str]:
        settings = {
            "causal": self._alignment,
            "scale": self._scale,
            "window": self._window,
            "softcap": self._softcap,
        }
        *outer, keys, size = descs["key"].dims  # benchdnn's key is transposed.
        shapes = (descs["query"].dims, (*outer, size, keys), descs["value"].dims)
        return (
            " ".join(f"{name}:{value}" for name, value in settings.items() if value is not None),
            ":".join(map(format_dims, shapes)),
        )


def _check_types(descs: Descs) -> None:
    for name in _INDEX_TENSORS:
        if name in descs and descs[name].dtype != DType.s32:
            raise InvalidArguments(f"{name} is {descs[name].dtype}, but must be s32")
    for name in ("mask", "sinks", "lse"):
        if name in descs:
            dtype = descs[name].dtype
            is_float = not dtype.is_integer and dtype.bits >= 8
            if not is_float and (name, dtype) != ("mask", DType.u8):
                other = ", or u8 with 1 = attend" if name == "mask" else ""
                raise InvalidArguments(f"{name} is {dtype}, but must be a floating type{other}")


def _check_heads(descs: Descs) -> None:
    for name in ("query", "key", "value", "dst"):
        dims = descs[name].dims
        if len(dims) != 4:
            raise InvalidArguments(f"{name} has dims {dims}, but needs four: [B, H, S, D]")
        if RUNTIME in dims[1::2]:
            raise Unimplemented(f"{name} has dims {dims}: heads and head size cannot be RUNTIME")
        if 0 in dims[1::2]:
            raise InvalidArguments(f"{name} has dims {dims}: heads and head size cannot be 0")
    query, key, value = (descs[name].dims for name in ("query", "key", "value"))
    if query[1] % key[1]:
        raise InvalidArguments(
            f"query has dims {query} and key {key}: {query[1]} heads are not a multiple of "
            f"{key[1]}. Dims are [B, H, S, D] whatever the order in memory"
        )
    _expect(descs, "key", (*key[:3], query[3]), "[B, Hkv, S, D] with query's head size")
    _expect(descs, "value", (*key[:3], value[3]), "key's, but for the head size")
    _expect(descs, "dst", (*query[:3], value[3]), "query's, with value's head size")


def _score_dims(descs: Descs) -> Dims:
    """Checks the optional tensors. Returns (sequences, heads, queries, keys)."""
    batch, heads, queries, _ = descs["query"].dims
    sequences, _, keys, _ = descs["key"].dims
    counted = "key"
    if "block_table" in descs:
        counted, table = "block_table", descs["block_table"].dims
        if len(table) != 2:
            raise InvalidArguments(f"block_table has dims {table}, but needs two: [B, pages]")
        sequences, keys = table[0], product((table[1], keys))
    source = f"where {counted} gives B = {sequences!r}"
    if "query_offsets" in descs:
        ends = RUNTIME if sequences == RUNTIME else sequences + 1
        _expect(descs, "query_offsets", (ends,), f"[B + 1], {source}")
        packed = (1, *descs["query"].dims[1:])
        _expect(descs, "query", packed, "[1, H, total, D], since there are query_offsets")
    else:
        _expect(descs, "query", (sequences, *descs["query"].dims[1:]), f"[B, H, S, D], {source}")
    _expect(descs, "kv_lengths", (sequences,), f"[B], {source}")
    full_rank = {name for name, desc in descs.items() if len(desc.dims) == 4}
    sinks = (1, heads, 1, 1) if "sinks" in full_rank else (heads,)
    _expect(descs, "sinks", sinks, "one for each query head")
    lse = (batch, heads, queries, 1) if "lse" in full_rank else (batch, heads, queries)
    _expect(descs, "lse", lse, "one for each row of query")
    scores = (sequences, heads, queries, keys)
    if "mask" in descs:
        dims = descs["mask"].dims
        wanted = tuple(1 if dim == 1 else full for dim, full in zip(dims, scores, strict=False))
        meaning = f"{scores} for [B, H, queries, keys], or 1 for any of them"
        _expect(descs, "mask", wanted if len(dims) == 4 else scores, meaning)
    return scores


def _expect(descs: Descs, name: str, wanted: Dims, meaning: str) -> None:
    """RUNTIME matches anything: each call is checked again."""
    dims = descs[name].dims if name in descs else wanted
    if len(dims) != len(wanted) or any(
        given != dim and RUNTIME not in (given, dim)
        for given, dim in zip(dims, wanted, strict=True)
    ):
        raise InvalidArguments(f"{name} has dims {dims}, but needs {wanted}: {meaning}")
