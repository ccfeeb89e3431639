"""Whatever a caller passes, nothing but dnn.Error comes out, and no text gets into a kernel."""

import contextlib
import inspect
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from runtime_harness import filled, matmul_desc

import dnnpy as dnn
from dnnpy import MemoryDesc
from dnnpy.post_ops import Binary, Eltwise, Glu, Prelu, Select, Sum
from dnnpy.primitives.base.plan import plan

MARK = "callers_text"
SQUARE = MemoryDesc((4, 4), "f32")
JUNK = (
    None, True, -1, 0, 13, 2**63, 10**400, 0.5, float("nan"), float("inf"), 1j, "", MARK, b"ab",
    (), [None], (-1, 2**70), [[1]], {}, {1: 2}, {"src": None}, object(), np.floating, dict,
    np.ones((2, 2)), np.arange(2), np.dtype("U2"), MemoryDesc((), "f32"),
    MemoryDesc((0, 4), "u4"), MemoryDesc((4, 4), "s64", "any"),
    MemoryDesc((dnn.RUNTIME, dnn.RUNTIME), "f16"),
)  # fmt: skip


def descriptors(engine):
    """A good call of each, from which one argument at a time is spoiled."""
    row, half = MemoryDesc((4,), "f32"), MemoryDesc((4, 2), "f32")
    indices, image = MemoryDesc((4,), "s32"), MemoryDesc((1, 4, 4), "f32")
    for kind, *args in (
        (dnn.MatmulDesc, SQUARE, SQUARE, SQUARE),
        (dnn.FullyConnectedDesc, SQUARE, SQUARE, SQUARE, row),
        (dnn.FullyConnectedBackwardDataDesc, SQUARE, SQUARE, SQUARE),
        (dnn.FullyConnectedBackwardWeightsDesc, SQUARE, SQUARE, SQUARE, row),
        (dnn.ConcatDesc, [SQUARE, SQUARE], 1),
        (dnn.ReorderDesc, SQUARE, SQUARE),
        (dnn.EltwiseDesc, "relu", SQUARE),
        (dnn.EltwiseBackwardDesc, "relu", SQUARE, SQUARE),
        (dnn.BinaryDesc, "add", SQUARE, SQUARE, SQUARE),
        (dnn.SoftmaxDesc, SQUARE),
        (dnn.RmsNormDesc, SQUARE, row),
        (dnn.LayerNormDesc, SQUARE, row, row),
        (dnn.ReductionDesc, "norm_lp_sum", SQUARE, MemoryDesc((4, 1), "f32")),
        (dnn.ResamplingDesc, "linear", image, image),
        (dnn.RopeDesc, SQUARE, half, half),
        (dnn.AttentionDesc, *[MemoryDesc((1, 1, 4, 4), "f32")] * 4),
        (dnn.CacheWriteDesc, *[MemoryDesc((4, 1, 1, 4), "f32")] * 4, indices),
        (dnn.TopKDesc, row, indices, row),
        (dnn.GroupedMatmulDesc, SQUARE, MemoryDesc((4, 4, 4), "f32"), SQUARE, SQUARE),
        (dnn.SortByExpertDesc, SQUARE, MemoryDesc((4, 1), "s32"), SQUARE, indices),
        (dnn.CombineExpertsDesc, SQUARE, MemoryDesc((4, 2), "s32"), half, SQUARE),
        (dnn.ConvolutionDesc, *[MemoryDesc((1, 1, 1), "f32")] * 3),
        (dnn.DeconvolutionDesc, *[MemoryDesc((1, 1, 1), "f32")] * 3),
        (dnn.GatherDesc, SQUARE, indices, SQUARE),
        (dnn.ScatterDesc, SQUARE, indices, SQUARE),
    ):
        yield partial(kind, engine, *args)
    yield partial(dnn.GroupNormDesc, engine, image, row, row, groups=2)
    yield partial(dnn.PoolingDesc, engine, "max", image, image, kernel=3, padding=1)


def other_calls(engine, stream):
    memory = filled(engine, SQUARE, 1)
    yield partial(MemoryDesc, (4, 4), "f32")
    yield partial(SQUARE.reshape, (16,))
    yield partial(SQUARE.permute, (1, 0))
    yield partial(SQUARE.submemory, (1, 1), (1, 1))
    yield from map(partial, (dnn.Attr, dnn.Quant, dnn.Dropout, Sum, Prelu))
    yield partial(Eltwise, "relu")
    yield partial(Glu, "relu")
    yield partial(Binary, "add", SQUARE)
    yield partial(Select, SQUARE, SQUARE)
    yield partial(dnn.Engine, engine.device)
    yield partial(dnn.Engine.from_context, engine.context)
    yield partial(dnn.Stream, engine)
    yield partial(dnn.Stream.from_queue, engine, stream.queue)
    yield partial(dnn.Memory, engine, SQUARE)
    yield partial(dnn.Memory.from_numpy, engine, np.ones((4, 4)), SQUARE)
    yield partial(dnn.Memory.from_buffer, engine, SQUARE, memory.buffer)
    yield partial(memory.view, SQUARE)
    yield partial(memory.submemory, (1, 1), (1, 1))
    yield partial(memory.write, stream, np.ones((4, 4)))
    yield partial(matmul_desc(engine, impl="ref").create)
    yield partial(dnn.MemoryPool, stream)
    yield partial(dnn.MemoryPool(stream).memory, SQUARE)


def sources(pd):
    """The programs of every kernel that accepts the problem. None is compiled."""
    return [
        " ".join((step.launch.text.source, *step.launch.text.options))
        for lowering in pd._state.lowerings
        for kernel in lowering.selection.runnable
        for step in plan(kernel, lowering.folded, lowering.policy.facts)
    ]


@pytest.mark.opencl
def test_junk_in_any_argument_is_refused_or_harmless(engine, stream):
    faults = {}
    for call in (*descriptors(engine), *other_calls(engine, stream)):
        call()
        signature = inspect.signature(call.func)
        good = signature.bind(*call.args, **call.keywords).arguments
        for name in signature.parameters:
            for junk in JUNK:
                try:
                    result = call.func(**{**good, name: junk})
                    if isinstance(result, dnn.Descriptor):
                        assert MARK not in "".join(sources(result))
                except dnn.Error:
                    pass
                except Exception as error:
                    faults[f"{call.func.__qualname__}({name}={junk!r:.30})"] = error
    assert not faults, "\n".join(f"{call}: {error!r}" for call, error in faults.items())


@pytest.mark.opencl
def test_every_descriptor_is_given_junk(engine):
    exported = {getattr(dnn, name) for name in dir(dnn) if name.endswith("Desc")} - {MemoryDesc}
    assert {call.func for call in descriptors(engine)} == exported


def labelled(value):
    """A value that prints as a name, as the members of a framework's enums do."""
    methods = dict.fromkeys(("__str__", "__repr__", "__format__", "hex"), lambda *_: MARK)
    return type("Labelled", (type(value),), methods)(value)


def test_values_reach_a_kernel_as_numbers_however_they_print(engine):
    """The extents are odd ones, so that no cache answers with an equal, plain descriptor."""
    m, k, n, zero, one, half = map(labelled, (37, 192, 43, 0, 1, 0.5))
    f16, u4, ab = map(labelled, ("f16", "u4", "ab"))
    src, dst = MemoryDesc((m, k), f16, strides=(k, one)), MemoryDesc((m, n), f16, ab)
    attr = dnn.Attr(
        scales={labelled("weights"): dnn.Quant(labelled(3), (labelled(64), one), f16, tag=ab)},
        post_ops=[
            Eltwise(labelled("linear"), half, half),
            Binary(labelled("mul"), dst),
            Sum(half, one, f16),
            Prelu(one),
        ],
        fpmath=labelled("f16"),
    )
    for pd in (
        dnn.MatmulDesc(engine, src, MemoryDesc((k, n), u4, labelled("any")), dst, attr=attr),
        dnn.ConcatDesc(engine, [src, dst], one, in_place=[zero]),
        dnn.ReorderDesc(engine, dst, MemoryDesc((m, n), u4, labelled("BA8b4a"))),
        dnn.EltwiseDesc(engine, labelled("pow"), dst, alpha=half, beta=half),
        dnn.BinaryDesc(engine, labelled("add"), dst, dst, dst),
        dnn.SoftmaxDesc(engine, dst, axis=one, scale=half, causal=one),
        dnn.RmsNormDesc(engine, dst, epsilon=half, impl=labelled("r")),
    ):
        texts = sources(pd)
        assert texts and MARK not in "".join(texts), pd


@st.composite
def tags(draw):
    """A good tag, with up to three slips of the pen."""
    letters = draw(st.permutations("abcd"[: draw(st.integers(1, 4))]))
    sizes = st.sampled_from([1, 2, 3, 16, 999_999_999])
    blocks = draw(st.lists(st.tuples(sizes, st.sampled_from(letters)), max_size=4))
    blocked = {letter for _, letter in blocks}
    tag = "".join(letter.upper() if letter in blocked else letter for letter in letters)
    tag += "".join(f"{size}{letter}" for size, letter in blocks)
    slips = st.text(max_size=2) | st.text("abxABXnchw0124@._ ", max_size=3) | st.just("2a" * 200)
    for _ in range(draw(st.integers(0, 3))):
        at = draw(st.integers(0, len(tag)))
        tag = tag[:at] + draw(slips) + tag[at + draw(st.integers(0, 1)) :]
    extents = st.sampled_from([0, 1, 2, 5, 17, dnn.RUNTIME])
    return draw(st.tuples(*[extents] * len(letters))), tag


@settings(max_examples=settings().max_examples * 4)
@given(tags())
def test_a_tag_is_refused_or_gives_each_element_its_own_place(engine, case):
    dims, tag = case
    desc = None
    with contextlib.suppress(dnn.InvalidArguments):
        desc = MemoryDesc(dims, "s32", tag)
    if desc and not desc.is_any and dnn.RUNTIME not in dims:
        assert MemoryDesc(dims, "s32", desc.tag) == desc
        if desc.nbytes < 2**20:
            values = np.arange(np.prod(dims)).reshape(dims)
            assert (dnn.Memory.from_numpy(engine, values, desc).numpy() == values).all()
