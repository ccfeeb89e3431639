"""`dnnpy.matmul`: describe, create and execute in one call, with numpy's rules for shapes."""

import numbers
from typing import Any

from .._core import host_layout
from .._core.dtypes import DType
from .._core.errors import InvalidArguments, require_instance
from .._core.extents import Dims
from .._core.memory_desc import MemoryDesc
from .._runtime.engine import Engine, backend_of
from .._runtime.memory import Memory, placement_of
from .._runtime.opencl.arrays import is_array
from .._runtime.stream import Stream, queue_of
from ..attrs.attr import Attr
from ..attrs.post_ops import Sum, glu_of
from .matmul import MatmulDesc

_STORED_TYPES = {dtype.numpy for dtype in DType if dtype != DType.s64}


def matmul(
    a: Any,
    b: Any,
    bias: Any = None,
    *,
    dtype: Any = None,
    attr: Attr | None = None,
    stream: Stream | None = None,
    impl: str | None = None,
    **args: Any,
) -> Any:
    """`a @ b + bias`, shaped as by numpy: a Memory if `a` or `b` is one, else a numpy array.

    `args` are the tensors that `attr` calls for, such as `weights_scales`. Arrays are copied to the
    device on every call. It waits for the result, unless that is a Memory and `stream` is given.
    """
    attr = Attr() if attr is None else attr
    require_instance("attr", attr, Attr)
    if glu_of(attr.post_ops):
        raise InvalidArguments("attr has a Glu, but matmul() keeps numpy's shapes: use MatmulDesc")
    memories = [value for value in (a, b, bias, *args.values()) if isinstance(value, Memory)]
    own_stream = stream
    if own_stream is None:
        own_stream = Stream(memories[0].engine if memories else Engine.default())
    require_instance("stream", own_stream, Stream)
    engine = own_stream.engine

    src, weights = _on_device(engine, "a", a), _on_device(engine, "b", b)
    src_dims, weights_dims, dst_dims, result_dims = _shapes(src.desc.dims, weights.desc.dims)
    tensors = {"src": _reshaped(src, src_dims), "weights": _reshaped(weights, weights_dims)}
    if bias is not None:
        added = _on_device(engine, "bias", bias)
        dims = _bias_dims(added.desc.dims, result_dims, src.desc.dims, weights.desc.dims)
        tensors["bias"] = _reshaped(added, _with_rank(dims, len(dst_dims)))
    dst = MemoryDesc(dst_dims, _result_type(tensors, attr) if dtype is None else dtype)
    bias_desc = None if bias is None else tensors["bias"].desc
    pd = MatmulDesc(
        engine, tensors["src"].desc, tensors["weights"].desc, dst, bias_desc, attr, impl=impl
    )
    if len(pd.outputs) > 1 or any(isinstance(op, Sum) and op.scale for op in attr.post_ops):
        raise InvalidArguments(
            "attr has a sum post-op or a second output, but matmul() makes one new result: "
            "use MatmulDesc"
        )
    tensors["dst"] = Memory(engine, dst)
    for name, value in args.items():
        if name in tensors:
            raise InvalidArguments(f"{name} is not a keyword of matmul(a, b, bias, ...)")
        is_ready = name not in pd.args or isinstance(value, Memory | numbers.Real)
        tensors[name] = value if is_ready else _on_device(engine, name, value, pd.args[name])

    pending = [w for memory in memories for w in list(placement_of(memory).storage.writes.values())]
    if queue_of(own_stream, backend_of(engine)).noted is not None:
        pending = []  # A recording runs on whatever the memories hold by then.
    pd.create().execute(own_stream, pending, **tensors)
    result = _reshaped(tensors["dst"], result_dims)
    if not (isinstance(a, Memory) or isinstance(b, Memory)):
        return result.numpy()
    if stream is None:
        own_stream.wait()
    return result


def _on_device(engine: Engine, name: str, value: Any, desc: MemoryDesc | None = None) -> Memory:
    if isinstance(value, Memory):
        return value
    if is_array(value):
        raise InvalidArguments(f"{name} is a pyopencl array: pass Memory.from_array({name})")
    try:
        array = host_layout.as_array(value)
        if desc is None and array.dtype.kind in "biu" and array.dtype not in _STORED_TYPES:
            desc = MemoryDesc(array.shape, DType.s32)
        return Memory.from_numpy(engine, array, desc)
    except InvalidArguments as error:
        raise InvalidArguments(f"{name}: {error}") from None


def _shapes(a: Dims, b: Dims) -> tuple[Dims, Dims, Dims, Dims]:
    """Of src, weights and dst, and of the result, which lacks the axis that a vector was given."""
    if not (a and b):
        raise InvalidArguments(f"a has shape {a} and b {b}: each needs at least one axis")
    rank = max(len(a), len(b), 2)
    src, weights = _with_rank(a, rank), _with_rank(b if len(b) > 1 else (*b, 1), rank)
    if src[-1] != weights[-2]:
        raise InvalidArguments(
            f"a has shape {a} and b {b}: the axes summed over differ, {src[-1]} and {weights[-2]}"
        )
    pairs = list(zip(src[:-2], weights[:-2], strict=True))
    if any(left != right and 1 not in (left, right) for left, right in pairs):
        raise InvalidArguments(f"a has shape {a} and b {b}: their batch axes do not broadcast")
    batch = tuple(right if left == 1 else left for left, right in pairs)
    result = batch + a[-2:-1] + b[1:][-1:]
    return src, weights, (*batch, src[-2], weights[-1]), result


def _bias_dims(bias: Dims, result: Dims, a: Dims, b: Dims) -> Dims:
    """It broadcasts against the result, so it too gets an axis for each vector."""
    dims = _with_rank(bias, len(result))
    if len(bias) > len(result) or any(d not in (1, r) for d, r in zip(dims, result, strict=True)):
        raise InvalidArguments(f"bias has shape {bias}, which does not broadcast to {result}")
    if len(b) == 1:
        dims = (*dims, 1)
    return (*dims[:-1], 1, dims[-1]) if len(a) == 1 else dims


def _with_rank(dims: Dims, rank: int) -> Dims:
    return (1,) * (rank - len(dims)) + dims


def _reshaped(memory: Memory, dims: Dims) -> Memory:
    if 0 in dims:
        return memory.view(MemoryDesc(dims, memory.desc.dtype))
    return memory.view(memory.desc.reshape(dims))


def _result_type(tensors: dict[str, Memory], attr: Attr) -> DType:
    types = {name: memory.desc.dtype for name, memory in tensors.items()}
    if all(dtype.is_integer for dtype in types.values()) and attr == Attr():
        return DType.s32
    floats = {types["src"], types["weights"]} & {DType.f16, DType.bf16, DType.f32, DType.f64}
    if len(floats) == 1:
        return floats.pop()
    return DType.f64 if DType.f64 in floats else DType.f32
