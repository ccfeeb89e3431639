"""What every call checks before it launches anything."""

import numpy as np
import pyopencl as cl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from runtime_harness import arguments, filled, matmul_desc

import dnnpy as dnn
from dnnpy import MemoryDesc
from dnnpy.primitives.base.arguments import check_overlap

SQUARE = MemoryDesc((4, 4), "f32")


@pytest.fixture(params=["execute", "bind"])
def call(request):
    def run(primitive, **args):
        stream = dnn.Stream(primitive.descriptor.engine)
        if request.param == "bind":
            return primitive.bind(**args)(stream)
        return primitive.execute(stream, **args)

    return run


def test_the_errors_share_a_base():
    for error in (dnn.InvalidArguments, dnn.Unimplemented, dnn.DeviceError):
        assert issubclass(error, dnn.Error)
    assert issubclass(dnn.InvalidArguments, ValueError)


@pytest.mark.parametrize(
    ("wrong", "fault"),
    [
        (MemoryDesc((4, 5), "f16"), "the types differ"),
        (MemoryDesc((4, 5), "s32"), "the types differ"),
        (MemoryDesc((5, 4), "f32"), "the dims differ"),
        (MemoryDesc((3, 5), "f32"), "the dims differ"),
        (MemoryDesc((1, 4, 5), "f32"), "the dims differ"),
        (MemoryDesc((4, 5), "f32", "ba"), "the layouts differ"),
        (MemoryDesc((4, 5), "f32", "aB8b"), "the layouts differ"),
        (MemoryDesc((4, 5), "f32", strides=(6, 1)), "the layouts differ"),
    ],
)
def test_a_memory_that_is_not_as_described_is_refused(engine, call, wrong, fault):
    pd = matmul_desc(engine)
    call(pd.create(), **arguments(pd))  # A call that is remembered must not vouch for the next.
    args = {**arguments(pd), "src": filled(engine, wrong, 1)}
    with pytest.raises(dnn.InvalidArguments, match=fault) as caught:
        call(pd.create(), **args)
    assert str(caught.value).startswith(f"src is {wrong}, but the primitive takes {pd.args['src']}")
    assert not args["dst"].numpy().any()


def test_missing_unknown_and_foreign_arguments(engine, call):
    pd = matmul_desc(engine)
    args = arguments(pd)
    with pytest.raises(dnn.InvalidArguments, match=r"weights is missing, wei is unknown.*takes"):
        call(pd.create(), src=args["src"], wei=args["weights"], dst=args["dst"])
    for wrong in (np.ones((4, 5), "f"), args["src"].desc, None, 1.0):
        with pytest.raises(dnn.InvalidArguments, match=r"src must be a dnnpy\.Memory"):
            call(pd.create(), **{**args, "src": wrong})


def test_numbers_must_fit_their_type(engine, call):
    pd = matmul_desc(engine, dtype="u8", attr=dnn.Attr(zero_points={"src": dnn.Quant(dtype="u8")}))
    args = arguments(pd, src=9)
    call(pd.create(), **{**args, "src_zero_points": 7})
    assert (args["dst"].numpy() == 10).all()
    for wrong in (256, -1, 0.5, float("nan"), 10**400, "7", None, [7], 1j, np.str_("7")):
        with pytest.raises(dnn.InvalidArguments, match="src_zero_points"):
            call(pd.create(), **{**args, "src_zero_points": wrong})


def test_runtime_extents_must_agree(engine, call):
    pd = matmul_desc(engine, m=dnn.RUNTIME, impl="ref")
    args = arguments(matmul_desc(engine))
    with pytest.raises(dnn.InvalidArguments, match="M is 4 in src but 3 in dst"):
        call(pd.create(), **{**args, "dst": args["dst"].submemory((3, 3), (0, 0))})
    repeated = dnn.Memory(engine, MemoryDesc((4, 3), "f32", strides=(0, 1)))
    with pytest.raises(dnn.InvalidArguments, match="dst"):
        call(pd.create(), **{**args, "dst": repeated})


@pytest.mark.opencl
def test_a_memory_cannot_reach_past_its_buffer(engine):
    memory = dnn.Memory(engine, SQUARE)
    for action, message in (
        (lambda: dnn.Memory.from_buffer(engine, SQUARE, memory.buffer, 4), "64 bytes.*needs 68"),
        (lambda: memory.view(MemoryDesc((17,), "f32")), "64 bytes.*needs 68"),
        (lambda: memory.view(MemoryDesc((129,), "u4")), "64 bytes.*needs 65"),
        (lambda: memory.view(MemoryDesc((4, 4), "f32", "aB8b")), "64 bytes.*needs 128"),
        (lambda: memory.view(MemoryDesc((8, 4), "f32").submemory((1, 4), (4, 0))), "needs 80"),
        (lambda: memory.view(MemoryDesc((2,), "f32"), -4), "offset=-4"),
        (lambda: memory.view(MemoryDesc((2,), "f32"), 2), "offset=2"),
        (lambda: memory.submemory((2, 4), (3, 0)), "out of bounds"),
        (lambda: memory.view(MemoryDesc((4, 4), "f32", "any")), "no layout yet"),
        (lambda: memory.view(MemoryDesc((dnn.RUNTIME, 4), "f32")), "RUNTIME"),
    ):
        with pytest.raises(dnn.InvalidArguments, match=message):
            action()


@pytest.mark.opencl
def test_a_read_only_buffer_cannot_be_an_output(engine, call):
    pd = matmul_desc(engine)
    call(pd.create(), **arguments(pd))
    buffer = cl.Buffer(engine.context, cl.mem_flags.READ_ONLY, 48)
    dst = dnn.Memory.from_buffer(engine, pd.args["dst"], buffer)
    with pytest.raises(dnn.InvalidArguments, match=r"dst is an output.*READ_ONLY"):
        call(pd.create(), **{**arguments(pd), "dst": dst})


def test_a_scratchpad_must_be_large_enough_and_apart(engine, call):
    pd = matmul_desc(engine, n=4, dst="u4", attr=dnn.Attr(scratchpad="user"), impl="ref")
    args, size = arguments(pd), pd.args["scratchpad"].nbytes
    call(pd.create(), **args)
    assert (args["dst"].numpy() == 5).all()
    scratchpad = args["scratchpad"]
    with pytest.raises(dnn.InvalidArguments, match=f"needs {size} dense bytes"):
        call(pd.create(), **{**args, "scratchpad": scratchpad.submemory((size - 1,), (0,))})
    with pytest.raises(dnn.InvalidArguments, match="scratchpad overlaps src"):
        call(pd.create(), **{**args, "src": scratchpad.view(pd.args["src"])})


@pytest.mark.opencl
def test_an_output_may_not_overlap_an_input(engine, call):
    primitive = matmul_desc(engine, 4, 4, 4).create()
    step = max(engine.device.mem_base_addr_align // 8, 128)
    whole = filled(engine, MemoryDesc((step,), "f32"), 1)
    src = whole.view(SQUARE, step)
    call(primitive, src=src, weights=src, dst=whole.view(SQUARE, step + 64))
    assert (whole.view(SQUARE, step + 64).numpy() == 4).all()
    for dst in (
        src,
        whole.view(SQUARE, step + 60),
        whole.view(SQUARE, step - 60),
        dnn.Memory.from_buffer(engine, SQUARE, whole.buffer, step),
        dnn.Memory.from_buffer(engine, SQUARE, whole.buffer.get_sub_region(step, 64)),
    ):
        with pytest.raises(dnn.InvalidArguments, match="dst overlaps src"):
            call(primitive, src=src, weights=filled(engine, SQUARE, 1), dst=dst)


def test_in_place_needs_every_element_in_the_same_place(engine, call):
    attr = dnn.Attr(post_ops=[dnn.post_ops.Binary("add", SQUARE)])
    pd = matmul_desc(engine, 4, 4, 4, attr=attr)
    args, whole = arguments(pd), filled(engine, MemoryDesc((20,), "f32"), 10)
    dst = whole.view(SQUARE)
    call(pd.create(), **{**args, "dst": dst, "post_op_0": dst})
    assert (dst.numpy() == 14).all()
    with pytest.raises(dnn.InvalidArguments, match="dst overlaps post_op_0"):
        call(pd.create(), **{**args, "dst": dst, "post_op_0": whole.view(SQUARE, 16)})
    transposed = dst.view(MemoryDesc((4, 4), "f32", "ba"))
    with pytest.raises(dnn.InvalidArguments, match="dst overlaps src"):
        call(dnn.ReorderDesc(engine, SQUARE, transposed.desc).create(), src=dst, dst=transposed)


@st.composite
def windows(draw):
    """A strided matrix in 256 bytes, and the half bytes that it covers."""
    dtype = dnn.DType(draw(st.sampled_from(["u4", "u8", "f32"])))
    rows, columns, step = (draw(st.integers(low, 3)) for low in (0, 1, 1))
    pitch, start = columns * step + draw(st.integers(0, 3)), draw(st.integers(0, 3))
    desc = MemoryDesc((rows, columns + start), dtype, strides=(pitch + start * step, step))
    desc = desc.submemory((rows, columns), (0, start))
    size = dtype.bits // 4
    places = [desc.offset0 + i * desc.strides[0] + j * step for i, j in np.ndindex(desc.dims)]
    return desc, {place * size + half for place in places for half in range(size)}


@given(first=windows(), second=windows())
def test_overlap_is_exact_for_interleaved_views(engine, first, second):
    whole = dnn.Memory(engine, MemoryDesc((256,), "u8"))
    args = {"dst": whole.view(first[0]), "src": whole.view(second[0])}
    if first[1] & second[1]:
        with pytest.raises(dnn.InvalidArguments, match="dst overlaps src"):
            check_overlap(args, ["dst"], [])
    else:
        check_overlap(args, ["dst"], [])


def test_onednns_forms_of_a_memory_and_a_call_get_advice(engine, stream):
    pd = matmul_desc(engine)
    with pytest.raises(dnn.InvalidArguments, match=r"Memory\(engine, desc\)"):
        dnn.Memory(SQUARE, engine)
    with pytest.raises(dnn.InvalidArguments, match=r"execute\(stream, \*\*args\)"):
        pd.create().execute(stream, arguments(pd))
