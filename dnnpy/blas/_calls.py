"""Each call views its operands as matrices, and runs one matmul."""

import contextlib

import numpy as np
import pyopencl as cl
import pyopencl.array

from .._codegen.view import View
from .._core.dtypes import DType
from .._core.errors import InvalidArguments
from .._core.memory_desc import MemoryDesc, layout_of, with_axes
from .._runtime.engine import Stream
from .._runtime.memory import Memory
from ..attrs.attr import Attr
from ..attrs.post_ops import Binary, PostOp, Sum
from ..primitives.base.arguments import check_overlap
from ..primitives.base.call import Events, as_events
from ..primitives.base.side_views import Descs, broadcast_view
from ..primitives.matmul import MatmulDesc
from ._operands import Operand, at_least, column, matrix, transposed

_ALPHA, _BETA = "post_op_0", "post_op_1_scale"


def gemm(
    stream: Stream,
    m: int,
    n: int,
    k: int,
    a: Operand,
    b: Operand,
    c: Operand,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    trans_a: bool = False,
    trans_b: bool = False,
    lda: int | None = None,
    ldb: int | None = None,
    ldc: int | None = None,
    a_offset: int = 0,
    b_offset: int = 0,
    c_offset: int = 0,
    wait_for: Events = None,
) -> cl.Event:
    """`c = alpha * op(a) @ op(b) + beta * c`, where op(a) is m x k and op(b) is k x n."""
    m, n, k = at_least(0, "m", m), at_least(0, "n", n), at_least(0, "k", k)
    left = matrix(stream, "a", a, (k, m) if _flag("trans_a", trans_a) else (m, k), lda, a_offset)
    right = matrix(stream, "b", b, (n, k) if _flag("trans_b", trans_b) else (k, n), ldb, b_offset)
    views = {
        "a": transposed(left) if trans_a else left,
        "b": transposed(right) if trans_b else right,
        "c": matrix(stream, "c", c, (m, n), ldc, c_offset),
    }
    return _noted(c, _multiply(stream, views, alpha, beta, _awaited(stream, wait_for, a, b, c)))


def gemv(
    stream: Stream,
    m: int,
    n: int,
    a: Operand,
    x: Operand,
    y: Operand,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    trans_a: bool = False,
    lda: int | None = None,
    incx: int = 1,
    incy: int = 1,
    a_offset: int = 0,
    x_offset: int = 0,
    y_offset: int = 0,
    wait_for: Events = None,
) -> cl.Event:
    """`y = alpha * op(a) @ x + beta * y`, where a is m x n as stored."""
    stored = matrix(stream, "a", a, (at_least(0, "m", m), at_least(0, "n", n)), lda, a_offset)
    # As a row times a matrix, which is the form that the fastest kernels stream.
    weights = stored if _flag("trans_a", trans_a) else transposed(stored)
    inputs, outputs = weights.desc.dims
    views = {
        "x": transposed(column(stream, "x", x, inputs, incx, x_offset)),
        "a": weights,
        "y": transposed(column(stream, "y", y, outputs, incy, y_offset)),
    }
    return _noted(y, _multiply(stream, views, alpha, beta, _awaited(stream, wait_for, a, x, y)))


def dot(
    stream: Stream,
    n: int,
    x: Operand,
    y: Operand,
    result: Operand,
    *,
    incx: int = 1,
    incy: int = 1,
    x_offset: int = 0,
    y_offset: int = 0,
    result_offset: int = 0,
    wait_for: Events = None,
) -> cl.Event:
    """Writes the sum of n products `x[i] * y[i]` to one element of `result`."""
    n = at_least(0, "n", n)
    views = {
        "x": transposed(column(stream, "x", x, n, incx, x_offset)),
        "y": column(stream, "y", y, n, incy, y_offset),
        "result": column(stream, "result", result, 1, 1, result_offset),
    }
    return _noted(result, _multiply(stream, views, 1, 0, _awaited(stream, wait_for, x, y, result)))


class _ScaledSumMatmul(MatmulDesc):
    """The scale of its sum comes with the call, so that a new beta compiles nothing."""

    def _views(self, descs: Descs) -> dict[str, View]:
        views = super()._views(descs)
        beta = broadcast_view(_BETA, views[_ALPHA].desc, views["dst"].extents)
        return views | {_BETA: beta}


def _multiply(
    stream: Stream, views: dict[str, Memory], alpha: float, beta: float, wait_for: Events
) -> cl.Event:
    """`views` holds the left factor, the right one and the product, under the caller's names."""
    alpha, beta = _scalar("alpha", alpha), _scalar("beta", beta)
    check_overlap(views, list(views)[-1:], ())
    src, weights, dst = views.values()
    if alpha == 0 or src.desc.dims[1] == 0:  # BLAS then leaves the product out, NaNs and all.
        alpha = 0
        src = src.submemory((src.desc.dims[0], 0), (0, 0))
        weights = weights.submemory((0, weights.desc.dims[1]), (0, 0))
    is_double = any(view.desc.dtype == DType.f64 for view in views.values())
    post_ops: list[PostOp] = [Binary("mul", MemoryDesc((1, 1), "f64" if is_double else "f32"))]
    kind, scalars = MatmulDesc, {_ALPHA: alpha}
    if beta != 0:
        post_ops.append(Sum())
        kind, scalars[_BETA] = _ScaledSumMatmul, beta
    # Without their offsets, all blocks of one shape share a primitive.
    left, right, out = (
        with_axes(v.desc, layout_of(v.desc).axes, offset0=0) for v in (src, weights, dst)
    )
    primitive = kind(stream.engine, left, right, out, attr=Attr(post_ops=post_ops)).create()
    return primitive.execute(stream, wait_for, src=src, weights=weights, dst=dst, **scalars)


def _scalar(name: str, value: float) -> float:
    if not isinstance(value, str | bytes) and not np.iscomplexobj(value):
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            return float(value)
    raise InvalidArguments(f"{name}={value!r} must be a real number that a float can hold")


def _flag(name: str, value: bool) -> bool:
    """BLAS's own "N" would count as true."""
    if not isinstance(value, bool | np.bool_):
        raise InvalidArguments(f"{name}={value!r} must be True or False")
    return bool(value)


def _awaited(stream: Stream, wait_for: Events, *operands: Operand) -> Events:
    """`wait_for`, and the work that is pending on pyopencl arrays."""
    arrays = [operand for operand in operands if isinstance(operand, pyopencl.array.Array)]
    pending = [event for array in arrays for event in array.events]
    # OpenCL lets one queue wait for another's event only once that queue is flushed.
    for queue in {event.command_queue for event in pending} - {None, stream.queue}:
        queue.flush()
    given = [] if wait_for is None else as_events(wait_for, stream.engine.context)
    return [*given, *pending] or None


def _noted(output: Operand, event: cl.Event) -> cl.Event:
    if isinstance(output, pyopencl.array.Array):
        output.add_event(event)
    return event
