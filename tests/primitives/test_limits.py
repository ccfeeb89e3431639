"""The limits in the manual: a problem at each is right, and one past it is refused."""

import math
import tracemalloc

import numpy as np
import pytest
from harness import check_matmul
from runtime_harness import arguments, filled, matmul_desc

import dnnpy as dnn
from dnnpy import MemoryDesc
from dnnpy.post_ops import Binary, Eltwise
from dnnpy.primitives.base import primitive

ONE = MemoryDesc((1,), "s32")


def test_rank_12(engine, stream, rng):
    src, weights = (2, 1) * 5 + (3, 5), (1, 2) * 5 + (5, 2)
    descs = (MemoryDesc(dims, "f32") for dims in (src, weights, (2,) * 10 + (3, 2)))
    check_matmul(dnn.MatmulDesc(engine, *descs), stream, rng)


def test_32_post_ops_each_with_a_tensor(engine, stream, rng):
    chain = [Binary(alg, MemoryDesc((1, 16), "f32")) for alg in ("add", "sub") * 16]
    check_matmul(matmul_desc(engine, 4, 64, 16, attr=dnn.Attr(post_ops=chain)), stream, rng)


def test_16384_concat_sources(engine, stream):
    values = np.arange(16384, dtype=np.int32)
    whole = dnn.Memory.from_numpy(engine, values.repeat(4))
    pd = dnn.ConcatDesc(engine, [ONE] * len(values), 0)
    sources = {f"src_{i}": whole.view(ONE, 16 * (16383 - i)) for i in range(len(values))}
    pd.create().execute(stream, dst=(dst := filled(engine, pd.args["dst"], -1)), **sources)
    np.testing.assert_array_equal(dst.numpy(), values[::-1])


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda _: MemoryDesc((1,) * 13, "f32"), "rank 13; the limit is 12"),
        (lambda _: MemoryDesc((1,), "f32").reshape((1,) * 13), "rank 13; the limit is 12"),
        (lambda _: MemoryDesc((2**30, 2**29 + 1), "u4"), r"over 2\^59 elements"),
        (lambda _: MemoryDesc((3,), "f32", strides=(2**58,)), r"over 2\^59 elements"),
        (lambda _: MemoryDesc((1,), "f32", "A" + "999999999a" * 2), r"over 2\^59 elements"),
        (lambda _: MemoryDesc((1,), "f32", "A" + "1a" * 128), "257 characters; the limit is 256"),
        (lambda _: dnn.Attr(post_ops=[Eltwise("abs")] * 33), "33 entries; the limit is 32"),
        (lambda e: dnn.ConcatDesc(e, [ONE] * 16385, 0), "16385 entries; the limit is 16384"),
    ],
)
def test_past_a_limit(engine, action, message):
    with pytest.raises(dnn.InvalidArguments, match=message):
        action(engine)


def test_a_kernel_is_never_given_more_work_groups_than_a_driver_can_count(engine, monkeypatch):
    """`dot` gives each element of dst a work-group."""
    with pytest.raises(dnn.Unimplemented, match="dst has 2147483648 elements"):
        matmul_desc(engine, 2**16, 8, 2**15, impl="dot")
    monkeypatch.setattr(primitive, "MAX_GROUPS", 11)
    late = dnn.Primitive(matmul_desc(engine, impl="dot"))
    with pytest.raises(dnn.Unimplemented, match=r"dot needs 12 work-groups.*the limit is 11"):
        late.bind(**arguments(late.descriptor))


def test_the_largest_problems_are_described_and_refused_in_little_memory(engine):
    side = math.isqrt(2**58)
    plain, blocked = (MemoryDesc((side, side), "f16", tag) for tag in ("ab", "BA16a16b"))
    attr = dnn.Attr(scales={"weights": dnn.Quant(0b11, (128, 1), "f16")})
    tracemalloc.start()
    try:
        for pd in (
            dnn.MatmulDesc(engine, plain, MemoryDesc(plain.dims, "u4", "any"), plain, attr=attr),
            dnn.ConcatDesc(engine, [plain, blocked], 1),
            dnn.ReorderDesc(engine, plain, blocked),
            dnn.SoftmaxDesc(engine, plain),
        ):
            assert pd.impl in pd.explain()
        for action in (
            lambda: dnn.Memory(engine, plain),
            lambda: dnn.Memory(engine, MemoryDesc((1, 1), "f32", "AB999999a999999b")),
            lambda: dnn.Memory.from_numpy(engine, np.broadcast_to(1.0, plain.dims), blocked),
        ):
            with pytest.raises(dnn.DeviceError, match="the largest buffer"):
                action()
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
