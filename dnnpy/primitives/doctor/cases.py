"""Problems that between them reach every kernel, and those that are timed."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ..._core.extents import RUNTIME
from ..._core.memory_desc import MemoryDesc
from ...attrs.attr import Attr
from ...attrs.quant import Quant
from ..attention import AttentionDesc
from ..base.descriptor import Descriptor
from ..cache_write import CacheWriteDesc
from ..concat import ConcatDesc
from ..convolution import ConvolutionDesc
from ..elementwise import BinaryDesc, EltwiseDesc
from ..indexed import GatherDesc, ScatterDesc
from ..matmul import MatmulDesc
from ..norms import GroupNormDesc, LayerNormDesc, RmsNormDesc
from ..reduction import ReductionDesc
from ..reorder import ReorderDesc
from ..rope import RopeDesc
from ..softmax import SoftmaxDesc
from ..spatial import PoolingDesc, ResamplingDesc
from ..top_k import TopKDesc

Describe = Callable[..., Descriptor]
"""Takes an engine, and maybe `impl`."""

_GROUPED = Attr(
    scales={"weights": Quant(0b11, (128, 1), "f16", tag="any")},
    zero_points={"weights": Quant(0b11, (128, 1), "u4", tag="any")},
)


def matmul(m: int, k: int, n: int, types: str, attr: Attr | None = None) -> Describe:
    src, weights, dst = types.split(":")
    return partial(
        MatmulDesc,
        src=MemoryDesc((m, k), src),
        weights=MemoryDesc((k, n), weights, "any"),
        dst=MemoryDesc((m, n), dst),
        attr=attr,
    )


def _attention(queries: int, dtype: str) -> Describe:
    query, key = MemoryDesc((1, 8, queries, 64), dtype), MemoryDesc((1, 2, 1024, 64), dtype)
    return partial(AttentionDesc, query=query, key=key, value=key, dst=query, causal=True)


def _concat(dims: tuple[int, ...], axis: int, *tags: str) -> Describe:
    return partial(ConcatDesc, srcs=[MemoryDesc(dims, "f16", tag) for tag in tags], axis=axis)


def _reorder(dims: tuple[int, ...], src: str, dst: str) -> Describe:
    return partial(ReorderDesc, src=MemoryDesc(dims, "f16", src), dst=MemoryDesc(dims, "f16", dst))


def checked() -> Iterator[tuple[str, Describe]]:
    for m in (1, 256):
        yield f"u4 M={m}", matmul(m, 4096, 4096, "f16:u4:f16", _GROUPED)
        yield f"bf16 M={m}", matmul(m, 4096, 4096, "bf16:bf16:bf16")
        yield f"int8 M={m}", matmul(m, 4096, 4096, "u8:s8:s32")
    yield "f32 M=256", matmul(256, 4096, 4096, "f32:f32:f32")
    yield "f32 dot", matmul(1, 4096, 1, "f32:f32:f32")
    image = MemoryDesc((1, 32, 14, 14), "f16", "any")
    for name, filters in (("3x3", (32, 32, 3, 3)), ("depthwise", (32, 1, 1, 3, 3))):
        weights = MemoryDesc(filters, "f16", "any")
        yield name, partial(ConvolutionDesc, src=image, weights=weights, dst=image, padding=1)
    yield "f16 step", _attention(1, "f16")
    yield "bf16 prompt", _attention(512, "bf16")

    yield "rows", _concat((64, 256), 1, "ab", "ab")
    yield "blocked", _concat((2, 32, 8, 8), 1, "aBcd16b", "aBcd16b")
    yield "ragged blocks", _concat((2, 20, 8, 8), 1, "aBcd16b", "aBcd16b")
    yield "two layouts", _concat((2, 32, 8, 8), 1, "abcd", "acdb")
    yield "any rows", _concat((RUNTIME, 256), 1, "ab", "ab")
    yield "transpose", _reorder((256, 256), "ab", "ba")
    yield "blocks", _reorder((2, 32, 8, 8), "acdb", "aBcd16b")
    per_token = {"dst": Quant(0b01, mode="dynamic")}
    tokens: Any = {"src": MemoryDesc((16, 1024), "f16"), "dst": MemoryDesc((16, 1024), "u8")}
    yield "per token", partial(ReorderDesc, **tokens, attr=Attr(per_token, per_token))

    rows, heads = MemoryDesc((16, 1024), "f16"), MemoryDesc((1, 2, 16, 64), "f16")
    indices, table = MemoryDesc((16,), "s32"), MemoryDesc((128, 32), "f32")
    cache, lengths = MemoryDesc((1, 2, 128, 64), "f16"), MemoryDesc((1,), "s32")
    caches = {"key_cache": cache, "value_cache": cache, "kv_lengths": lengths}
    image, half = (MemoryDesc((2, 32, size, size), "f16", "nhwc") for size in (16, 8))
    others: dict[Describe, dict[str, Any]] = {
        SoftmaxDesc: {"src": rows},
        RmsNormDesc: {"src": rows},
        LayerNormDesc: {"src": rows},
        GroupNormDesc: {"src": image, "groups": 4},
        ReductionDesc: {"alg": "sum", "src": rows, "dst": MemoryDesc((16, 1), "f16")},
        PoolingDesc: {"alg": "max", "src": image, "dst": half, "kernel": 2, "strides": 2},
        ResamplingDesc: {"alg": "linear", "src": half, "dst": image},
        EltwiseDesc: {"alg": "gelu_tanh", "src": rows},
        BinaryDesc: {"alg": "mul", "src_0": rows, "src_1": rows, "dst": rows},
        TopKDesc: {"src": rows, "indices": MemoryDesc((16, 8), "s32")},
        GatherDesc: {"src": rows, "indices": indices, "dst": rows},
        ScatterDesc: {"src": rows, "indices": indices, "dst": rows},
        RopeDesc: {"src": heads, "cos": table, "sin": table},
        CacheWriteDesc: {"key": heads, "value": heads, **caches},
    }
    yield from (("f16", partial(kind, **arguments)) for kind, arguments in others.items())


def timed() -> Iterator[tuple[str, Describe]]:
    yield "u4 1x4096:4096x4096", matmul(1, 4096, 4096, "f16:u4:f16", _GROUPED)
    for name, types, attr in (
        ("u4", "f16:u4:f16", _GROUPED),
        ("bf16", "bf16:bf16:bf16", None),
        ("int8", "u8:s8:s32", None),
    ):
        yield f"{name} 512x2048:2048x2048", matmul(512, 2048, 2048, types, attr)
