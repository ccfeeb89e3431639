"""Each call views its operands as matrices, and runs one matmul."""

import re
from collections.abc import Iterable
from typing import Any, TypeAlias

from .. import (
    RUNTIME,
    Attr,
    DType,
    InvalidArguments,
    MatmulDesc,
    Memory,
    MemoryDesc,
    Pending,
    Stream,
)
from ..post_ops import Binary, Sum
from ._checks import at_least, flag, scalar
from ._operands import Operand, column, is_array, matrix, transposed

Event: TypeAlias = Any
"""What `Primitive.execute` returns."""
Events: TypeAlias = Iterable[Event] | None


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
) -> Event:
    """`c = alpha * op(a) @ op(b) + beta * c`, where op(a) is m x k and op(b) is k x n."""
    m, n, k = at_least(0, "m", m), at_least(0, "n", n), at_least(0, "k", k)
    left = matrix(stream, "a", a, (k, m) if flag("trans_a", trans_a) else (m, k), lda, a_offset)
    right = matrix(stream, "b", b, (n, k) if flag("trans_b", trans_b) else (k, n), ldb, b_offset)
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
) -> Event:
    """`y = alpha * op(a) @ x + beta * y`, where a is m x n as stored."""
    stored = matrix(stream, "a", a, (at_least(0, "m", m), at_least(0, "n", n)), lda, a_offset)
    # As a row times a matrix, which is the form that the fastest kernels stream.
    weights = stored if flag("trans_a", trans_a) else transposed(stored)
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
) -> Event:
    """Writes the sum of n products `x[i] * y[i]` to one element of `result`."""
    n = at_least(0, "n", n)
    views = {
        "x": transposed(column(stream, "x", x, n, incx, x_offset)),
        "y": column(stream, "y", y, n, incy, y_offset),
        "result": column(stream, "result", result, 1, 1, result_offset),
    }
    return _noted(result, _multiply(stream, views, 1, 0, _awaited(stream, wait_for, x, y, result)))


def _multiply(
    stream: Stream, views: dict[str, Memory], alpha: float, beta: float, wait_for: Any
) -> Event:
    """`views` holds the left factor, the right one and the product, under the caller's names."""
    alpha, beta = scalar("alpha", alpha), scalar("beta", beta)
    src, weights, dst = views.values()
    if alpha == 0 or src.desc.dims[1] == 0:  # BLAS then leaves the product out, NaNs and all.
        alpha = 0
        src = src.submemory((src.desc.dims[0], 0), (0, 0))
        weights = weights.submemory((0, weights.desc.dims[1]), (0, 0))
    is_double = any(view.desc.dtype == DType.f64 for view in views.values())
    # Both scalars come with the call, so that new ones compile nothing.
    post_ops: list[Binary | Sum] = [
        Binary("mul", MemoryDesc((1, 1), "f64" if is_double else "f32"))
    ]
    args = {"src": src, "weights": weights, "dst": dst, "post_op_0": alpha}
    if beta != 0:
        post_ops.append(Sum(RUNTIME))
        args["post_op_1_scale"] = beta
    # Without their offsets, all blocks of one shape share a primitive.
    left, right, out = (
        MemoryDesc(desc.dims, desc.dtype, strides=desc.strides)
        for desc in (src.desc, weights.desc, dst.desc)
    )
    try:
        pd = MatmulDesc(stream.engine, left, right, out, attr=Attr(post_ops=post_ops))
        return pd.create().execute(stream, wait_for, **args)
    except InvalidArguments as error:
        names = dict(zip(args, [*views, "alpha", "beta"], strict=False))
        message = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(error))
        raise InvalidArguments(message) from None


def _awaited(stream: Stream, wait_for: Events, *operands: Operand) -> Events:
    """`wait_for`, and the work that is pending on pyopencl arrays."""
    try:
        given = [] if wait_for is None else list(wait_for)
    except TypeError:
        kind = type(wait_for).__name__
        raise InvalidArguments(f"wait_for must be a list of events, not {kind}") from None
    pending = [event for operand in operands if is_array(operand) for event in operand.events]
    # OpenCL lets one queue wait for another's event only once that queue is flushed.
    for queue in {event.command_queue for event in pending} - {None}:
        if queue != stream.queue:
            queue.flush()
    return given + pending or None


def _noted(output: Operand, event: Event) -> Event:
    if is_array(output) and not isinstance(event, Pending):  # A recorded call has no event.
        output.add_event(event)
    return event
