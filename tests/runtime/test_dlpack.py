"""Tensors shared with no copy: host ones on a CPU device, CUDA ones under the CUDA runtime."""

import gc
import weakref

import numpy as np
import pytest
from runtime_harness import filled

import dnnpy as dnn
from dnnpy import Memory, MemoryDesc

torch = pytest.importorskip("torch")


@pytest.fixture(scope="module")
def place():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="module")
def engine(place):
    return dnn.Engine("gpu", runtime="cuda") if place == "cuda" else dnn.Engine()


@pytest.fixture(scope="module")
def stream(engine):
    return dnn.Stream(engine)


def library(name, place):
    """Its conversions from and to numpy, and its `from_dlpack`."""
    if name == "torch":
        return lambda a: torch.tensor(a, device=place), lambda t: t.cpu().numpy(), torch.from_dlpack
    if name == "numpy or cupy":
        module = pytest.importorskip("cupy") if place == "cuda" else np
        return module.array, getattr(module, "asnumpy", np.array), module.from_dlpack
    jax = pytest.importorskip("jax")
    return jax.numpy.array, np.array, jax.numpy.from_dlpack


def double(stream, src, dst):
    pd = dnn.EltwiseDesc(stream.engine, "linear", src.desc, dst.desc, alpha=2)
    return pd.create().execute(stream, src=src, dst=dst)


VIEWS = {
    "whole": lambda a: a,
    "transposed": lambda a: a.T,
    "odd offset": lambda a: a[1:, 3:],
    "steps": lambda a: a[::2, 1::4],
    "one element": lambda a: a[2:3, 5:6],
}


@pytest.mark.parametrize("name", ["torch", "numpy or cupy"])
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", [np.float16, np.int8])
def test_a_kernel_works_on_the_callers_tensor(stream, place, rng, name, view, dtype):
    to_device, to_host, _ = library(name, place)
    expected = rng.integers(-50, 50, (6, 32)).astype(dtype)
    tensor = to_device(expected)
    memory = Memory.from_dlpack(stream.engine, VIEWS[view](tensor))
    double(stream, memory, memory).wait()
    VIEWS[view](expected)[...] *= 2
    np.testing.assert_array_equal(to_host(tensor), expected)
    tensor += 1
    np.testing.assert_array_equal(memory.numpy(), VIEWS[view](expected) + 1)


@pytest.mark.parametrize("name", ["torch", "numpy or cupy", "jax"])
def test_there_and_back_with_each_owner_dropped_first(stream, place, rng, name):
    to_device, to_host, from_dlpack = library(name, place)
    values = rng.normal(size=(256, 1024)).astype(np.float32)
    src = Memory.from_dlpack(stream.engine, to_device(values))
    litter = [to_device(np.full_like(values, np.nan)) for _ in range(4)]
    dst = filled(stream.engine, MemoryDesc(values.shape, "f32", "ba"), np.nan)
    double(stream, src, dst)
    result = from_dlpack(dst)
    del src, dst
    gc.collect()
    litter += [filled(stream.engine, MemoryDesc(values.shape, "f32"), np.nan) for _ in range(4)]
    np.testing.assert_array_equal(to_host(result), 2 * values)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("bfloat16", "bf16"), ("float8_e4m3fn", "f8_e4m3"), ("float8_e5m2", "f8_e5m2"),
     ("float8_e8m0fnu", "e8m0"), ("int32", "s32"), ("int64", "s64"), ("float64", "f64")],
)  # fmt: skip
def test_types_and_addresses_survive_the_round_trip(engine, place, name, dtype):
    tensor = torch.tensor([[1, 2, 4], [8, 16, 32]]).to(getattr(torch, name)).to(place)[:, 1:]
    memory = Memory.from_dlpack(engine, tensor)
    assert memory.desc == MemoryDesc((2, 2), dtype, strides=(3, 1))
    assert memory.numpy().astype(float).tolist() == [[2, 4], [16, 32]]
    back = torch.from_dlpack(memory.submemory((1, 2), (1, 0)))
    assert (back.dtype, back.data_ptr()) == (tensor.dtype, tensor[1].data_ptr())


def test_our_own_memory_is_shared_not_copied(stream):
    memory = filled(stream.engine, MemoryDesc((5, 3), "f32"), 1)
    tensor = torch.from_dlpack(memory)
    double(stream, memory, memory).wait()
    assert (tensor == 2).all()
    tensor += 1
    assert (memory.numpy() == 3).all()


def test_scalars_empty_tensors_broadcasts_flags_and_parameters(engine, place):
    for tensor in (
        torch.tensor(3.0, device=place),
        torch.ones(0, 4, device=place),
        torch.arange(3.0, device=place).expand(2, 3),
        torch.tensor([True, False], device=place),
        torch.nn.Parameter(torch.ones(2, device=place)),
    ):
        memory = Memory.from_dlpack(engine, tensor)
        assert memory.numpy().tolist() == torch.from_dlpack(memory).tolist() == tensor.tolist()


def test_the_owner_is_let_go_with_the_last_view(stream, place):
    if place == "cpu":
        array = np.ones(8, np.float32)
        dropped = weakref.ref(array)
        is_held = lambda: dropped() is not None  # noqa: E731
    else:
        before, array = torch.cuda.memory_allocated(), torch.ones(8, device=place)
        is_held = lambda: torch.cuda.memory_allocated() > before  # noqa: E731
    part = Memory.from_dlpack(stream.engine, array).submemory((4,), (4,))
    del array
    double(stream, part, part)
    assert is_held()
    del part
    stream.wait()
    assert not is_held()


def test_overlap_is_seen_across_imports(stream, place):
    ours = filled(stream.engine, MemoryDesc((4096,), "f32"), 1)
    for tensor in (torch.ones(4096, device=place), torch.from_dlpack(ours)):
        src, shifted, apart = (
            Memory.from_dlpack(stream.engine, tensor[start : start + 2000])
            for start in (0, 1999, 2000)
        )
        double(stream, src, apart)
        with pytest.raises(dnn.InvalidArguments, match="dst overlaps src"):
            double(stream, src, shifted)
    with pytest.raises(dnn.InvalidArguments, match="dst overlaps src"):
        double(stream, ours.submemory((2000,), (0,)), shifted)


def test_what_cannot_be_shared_is_named(stream, place):
    engine, to_device = stream.engine, library("numpy or cupy", place)[0]
    for tensor, message in (
        ([1.0], "must support DLPack"),
        (torch.ones(2, dtype=torch.int16, device=place), "torch.int16, not one of"),
        (to_device(np.ones(4, np.float32))[::-1], "no stride may be negative"),
        (torch.ones(2, device=place).to_sparse(), "cannot be shared"),
        (torch.ones(2, device="meta" if place == "cpu" else "cpu"), "cannot be shared|is on the"),
    ):
        with pytest.raises(dnn.InvalidArguments, match=message):
            Memory.from_dlpack(engine, tensor)
    for desc in (MemoryDesc((4,), "u4"), MemoryDesc((2, 16), "f32", "aB8b")):
        with pytest.raises(BufferError, match="DLPack cannot describe"):
            torch.from_dlpack(Memory(engine, desc))


def test_a_read_only_array_is_never_written(stream, place):
    if place == "cuda":
        stream = dnn.Stream(dnn.Engine("cpu"))
    memory = Memory.from_dlpack(stream.engine, np.frombuffer(bytes(16), np.float32))
    with pytest.raises(dnn.InvalidArguments, match="READ_ONLY"):
        double(stream, memory, memory)
    with pytest.raises(dnn.InvalidArguments, match="read-only"):
        memory.write(stream, np.ones(4))
    assert not np.from_dlpack(memory).flags.writeable


def test_a_call_on_bare_addresses(stream, place):
    engine, rows = stream.engine, MemoryDesc((dnn.RUNTIME, 64), "f32")
    weights = torch.randn(64, 64, device=place)
    pd = dnn.MatmulDesc(engine, rows, MemoryDesc((64, 64), "f32"), rows)
    five = MemoryDesc((5, 64), "f32")
    fixed = Memory.from_dlpack(engine, weights)
    call = pd.create().bind_addresses(dst=five, src=five, weights=fixed)
    for _ in range(3):
        src, dst = torch.randn(5, 64, device=place), torch.full((5, 64), torch.nan, device=place)
        expected = (src.double() @ weights.double()).cpu()
        call(stream, dst.data_ptr(), src.data_ptr()).wait()
        torch.testing.assert_close(dst.cpu().double(), expected, atol=1e-4, rtol=0)
    with pytest.raises(dnn.InvalidArguments, match=r"src's address.* multiple of 16"):
        call(stream, dst.data_ptr(), src.data_ptr() + 4)
    with pytest.raises(dnn.InvalidArguments, match="takes dst, src"):
        call(stream, dst.data_ptr())
