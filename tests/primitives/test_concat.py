import attrs
import numpy as np
import ocloc
import ptxas
import pytest
from concat_harness import as_gpu, check_concat, check_every_concat_kernel, sources
from harness import Guarded, execute, random_arguments, raw_bytes

import dnnpy as dnn
from dnnpy import MemoryDesc
from dnnpy._codegen.concat_lines import feature_lines
from dnnpy.gpu.intel.concat.blocked import spatial_tile
from dnnpy.post_ops import Binary, Eltwise
from dnnpy.primitives.base.plan import plan


def joined(srcs, tag, dtype=None, axis=1):
    dims = list(srcs[0].dims)
    dims[axis] = sum(src.dims[axis] for src in srcs)
    return MemoryDesc(dims, dtype or srcs[0].dtype, tag)


def run(pd, stream, arrays, **scales):
    args = {
        f"src_{index}": dnn.Memory.from_numpy(pd.engine, array, pd.srcs[index])
        for index, array in enumerate(arrays)
    }
    dst = Guarded(pd.engine, pd.args["dst"]).memory
    pd.create().execute(stream, **args, **scales, dst=dst)
    return dst


@pytest.mark.parametrize("types", ["s8 f16 bf16", "u4 u4 u4", "f64 s4 f4_e2m1"])
def test_mixed_types_and_layouts_with_a_scale_and_an_activation(stream, rng, types):
    a, b, c = types.split()
    srcs = sources([5, 0, 1], a, "nChw8c") + sources([3], b, "nhwc")
    attr = dnn.Attr(scales={"src_2": dnn.Quant()}, post_ops=[Eltwise("exp")])
    pd = dnn.ConcatDesc(stream.engine, srcs, -3, joined(srcs, "nChw16c", c), attr)
    check_concat(pd, stream, rng)


@pytest.mark.parametrize(
    ("dtype", "tag"),
    [
        ("f16", "b_fs_yx_fsv16"),
        ("s8", "b_fs_yx_fsv32"),
        ("f32", "nChw16c"),
        ("u8", "nChw16c"),
        ("u8", "byxf"),
    ],
)
def test_sources_that_start_inside_a_block(stream, rng, dtype, tag):
    srcs = sources([13, 64, 1, 67], dtype, tag, (4, None, 2, 4))
    engine = as_gpu(stream.engine)
    checked = check_every_concat_kernel(engine, stream, rng, srcs, 1, joined(srcs, tag))
    assert "features" in checked
    has_subgroups = {"cl_intel_subgroups_char", "cl_khr_fp16"} <= engine._backend.facts.extensions
    assert ("blocked" in checked) == (has_subgroups and tag != "byxf")


@pytest.mark.parametrize("tag", ["nchw", "nChw16c"])
def test_sources_in_other_layouts_are_transposed(stream, rng, tag):
    srcs = (
        sources([13], "f16", "nchw") + sources([20], "s8", "nhwc") + sources([1], "f16", "nChw8c")
    )
    attr = dnn.Attr(scales={"src_0": dnn.Quant()}, post_ops=[Eltwise("linear", 1, 1)])
    pd = dnn.ConcatDesc(as_gpu(stream.engine), srcs, 1, joined(srcs, tag), attr)
    assert pd.impl == "generic:concat:mixed"
    check_concat(pd, stream, rng)


def test_a_transposed_source_may_start_and_end_inside_a_block(stream, rng):
    srcs = sources([5, 53], "s8", "nchw", (2, None, 5, 8))
    pd = dnn.ConcatDesc(stream.engine, srcs, 1, joined(srcs, "nChw16c"), impl="mixed")
    check_concat(pd, stream, rng)


@pytest.mark.parametrize(
    ("dims", "dtype", "tags"),
    [
        ((2, 150, 10, 16), "f16", "nchw nhwc"),
        ((2, 144, 10, 16), "s8", "nhwc nchw"),
        ((2, 35, 8, 8), "s8", "nchw nChw16c"),
        ((2, 35, 3, 5), "f32", "nChw16c nchw"),
        ((1, 1, 2, 4), "f16", "nchw nChw16c"),
        ((2, 1, 2, 4), "f16", "nChw16c nchw"),
        ((1, 21, 7, 7), "bf16", "nchw nChw8c"),
    ],
)
def test_a_reorder_transposes_in_tiles(stream, rng, dims, dtype, tags):
    for engine in (stream.engine, as_gpu(stream.engine)):
        pd = dnn.ReorderDesc(engine, *(MemoryDesc(dims, dtype, tag) for tag in tags.split()))
        assert pd.impl == "generic:reorder:transpose"
        values = random_arguments(rng, pd.args)
        np.testing.assert_array_equal(execute(pd, stream, values)["dst"], values["src"])


@pytest.mark.parametrize("tags", ["nhwc nChw16c", "nChw16c nhwc", "nChw32c nChw16c"])
def test_a_change_of_blocks_stays_inside_a_plane_of_any_size(stream, rng, tags):
    src_tag, dst_tag = tags.split()
    srcs = sources([21, 40], "f16", src_tag, (2, None, 3, 7))
    pd = dnn.ConcatDesc(as_gpu(stream.engine), srcs, 1, joined(srcs, dst_tag))
    assert pd.impl == "generic:concat:features"
    check_concat(pd, stream, rng)


def test_padded_channels_along_a_spatial_axis_leave_no_nan(stream):
    srcs = [MemoryDesc((1, 1, height, 1), "f32", "nChw8c") for height in (1, 2)]
    for impl in dnn.ConcatDesc(stream.engine, srcs, 2).impls:
        dst = run(dnn.ConcatDesc(stream.engine, srcs, 2, impl=impl), stream, [[1], [2, 3]])
        raw = raw_bytes(dst, "f32")
        assert raw.tolist() == [1, *[0] * 7, 2, *[0] * 7, 3, *[0] * 7]


def test_mixed_layouts_need_no_layout_for_dst(stream):
    srcs = [MemoryDesc((1, 8, 2, 2), "f32", "nChw16c"), MemoryDesc((1, 3, 2, 2), "f32", "nchw")]
    pd = dnn.ConcatDesc(stream.engine, srcs, 1)
    dst = run(pd, stream, [np.full(src.dims, 1 + i) for i, src in enumerate(srcs)])
    assert dst.numpy().reshape(11, 4).T.tolist() == [[1] * 8 + [2] * 3] * 4
    assert (dst.desc.tag, dst.desc.padded_dims, dst.desc.nbytes) == ("abcd", (1, 11, 2, 2), 176)


@pytest.mark.parametrize("rows", [(0, 1, 2), (1, 0, 2), (1, 2, 0), (0, 0, 0)])
def test_empty_sources_add_nothing(stream, rng, rows):
    arrays = [rng.standard_normal((count, 2), np.float32) for count in rows]
    pd = dnn.ConcatDesc(stream.engine, [MemoryDesc(a.shape, "f32") for a in arrays], 0)
    np.testing.assert_array_equal(run(pd, stream, arrays).numpy(), np.vstack(arrays), strict=True)


@pytest.mark.parametrize("tag", ["nchw", "nChw16c"])
def test_a_thousand_sources_take_one_program_and_few_launches(stream, rng, tag):
    srcs = sources(rng.integers(1, 20, 1000).tolist(), "f16", tag, (2, None, 1, 3))
    pd = dnn.ConcatDesc(stream.engine, srcs, 1, joined(srcs, tag))
    assert not pd.impl.endswith("ref")
    assert len(ocloc.program_texts(pd)) == 1
    selection = pd._state.lowerings[0].selection
    launches = plan(selection.ranked[0], selection.problem, stream.engine._backend.facts)
    assert len(launches) <= (16 if stream.engine.device.max_parameter_size >= 3840 else 46)

    arrays = [rng.standard_normal(src.dims).astype(np.float16) for src in srcs]
    np.testing.assert_array_equal(run(pd, stream, arrays).numpy(), np.concatenate(arrays, 1))


def test_sources_of_many_launches_keep_their_own_scales(stream, rng):
    few_arguments = attrs.evolve(as_gpu(stream.engine)._backend.facts, max_parameter_bytes=400)
    srcs = sources([3, 16, 21, 5, 1, 32, 7], "s8", "nChw16c")
    attr = dnn.Attr(scales={f"src_{index}": dnn.Quant() for index in range(len(srcs))})
    engine = ocloc.pretend(stream.engine, few_arguments)
    check_every_concat_kernel(engine, stream, rng, srcs, 1, joined(srcs, "nChw16c", "f16"), attr)


def test_scales_may_be_numbers(stream, rng):
    srcs = sources([3, 16], "s8", "bfyx")
    attr = dnn.Attr(scales={"src_0": dnn.Quant(), "src_1": dnn.Quant()})
    pd = dnn.ConcatDesc(stream.engine, srcs, 1, joined(srcs, "bfyx", "f32"), attr)
    first, second = (rng.integers(-128, 128, src.dims) for src in srcs)
    dst = run(pd, stream, [first, second], src_0_scales=0.5, src_1_scales=-3)
    np.testing.assert_array_equal(dst.numpy(), np.concatenate([first / 2, second * -3], 1))


def test_producers_write_in_place_and_the_concat_skips_them(stream, rng):
    engine, srcs = stream.engine, sources([16, 5, 14], "f32", "nChw16c")
    dst = dnn.Memory(engine, joined(srcs, "nChw16c"))
    pd = dnn.ConcatDesc(engine, srcs, 1, dst.desc, in_place=[0])
    assert [view is not None for view in pd.src_views] == [True, True, False]
    assert list(pd.args) == ["src_1", "src_2", "dst"]

    arrays = [rng.standard_normal(src.dims, np.float32) for src in srcs]
    memories = [dnn.Memory.from_numpy(engine, *pair) for pair in zip(arrays, srcs, strict=True)]
    producer = dnn.EltwiseDesc(engine, "abs", srcs[0], pd.src_views[0]).create()
    producer.execute(stream, src=memories[0], dst=dst.view(pd.src_views[0]))
    pd.create().execute(stream, src_1=memories[1], src_2=memories[2], dst=dst)
    np.testing.assert_array_equal(dst.numpy(), np.concatenate([abs(arrays[0]), *arrays[1:]], 1))


@pytest.mark.parametrize("in_place", [[2], [0, 1, 2]])
def test_padding_after_a_source_in_place_is_zeroed(stream, rng, in_place):
    srcs = sources([16, 16, 3], "f16", "nChw16c")
    check_every_concat_kernel(stream.engine, stream, rng, srcs, 1, in_place=in_place)


def test_a_source_whose_values_change_has_no_view(engine):
    srcs = sources([2, 3]) + sources([4], "f16")
    attr = dnn.Attr(scales={"src_0": dnn.Quant()})
    pd = dnn.ConcatDesc(engine, srcs, 1, joined(srcs, "nhwc"), attr)
    assert pd.src_views == (None, pd.args["dst"].submemory((2, 3, 3, 4), (0, 2, 0, 0)), None)
    relu = dnn.Attr(post_ops=[Eltwise("relu")])
    assert dnn.ConcatDesc(engine, srcs[:2], 1, attr=relu).src_views == (None, None)


TWO = sources([13, 3], "f32", "nChw16c")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"srcs": []}, "at least one MemoryDesc"),
        ({"srcs": [TWO[0], (2, 3)]}, "src_1 must be a MemoryDesc"),
        ({"srcs": TWO * 8193}, "16386 entries; the limit is 16384"),
        ({"axis": 4}, "axis=4 is not an axis"),
        ({"axis": 0}, r"src_1 has dims \(2, 3, 3, 4\).*only along axis 0"),
        ({"srcs": sources([1], tag="any")}, "a source needs a layout"),
        ({"srcs": TWO + sources([1], "s8")}, "they are f32, s8: give dst"),
        ({"dst": TWO[0]}, r"the dims \(2, 16, 3, 4\)"),
        ({"in_place": [2]}, "must name sources from 0 to 1"),
        ({"in_place": [1], "dst": joined(TWO, "nChw16c")}, "src_1 has no view.*cuts through"),
        ({"attr": dnn.Attr(scales={"src_2": dnn.Quant()})}, "scales for src_0 to src_1"),
        ({"attr": dnn.Attr(scales={"src_0": dnn.Quant(2)})}, "one scale for each source"),
        ({"attr": dnn.Attr(post_ops=[Binary("add", TWO[0])])}, "takes only Eltwise"),
        ({"attr": dnn.Attr(zero_points={"dst": dnn.Quant()})}, "only scales and post-ops"),
    ],
)
def test_bad_arguments_are_named(engine, change, message):
    with pytest.raises(dnn.InvalidArguments, match=message):
        dnn.ConcatDesc(engine, **{"srcs": TWO, "axis": 1, **change})


def blocked_on(engine, device, dtype, tag, channels, plane=(56, 56)):
    srcs = sources(channels, dtype, tag, (8, None, *plane))
    return dnn.ConcatDesc(ocloc.pretend(engine, ocloc.GPUS[device]), srcs, 1, joined(srcs, tag))


@pytest.mark.parametrize(
    ("dtype", "channels", "plane", "row_gap", "positions"),
    [
        ("f32", (16, 32), (4, 6), 0, 4),
        ("f32", (13, 32), (4, 6), 0, 2),
        ("f16", (13, 32), (4, 6), 0, 4),
        ("s8", (13, 32), (4, 6), 0, 8),
        ("s8", (13, 32), (4, 6), 1, 2),
        ("s8", (13, 32), (7, 7), 0, 1),
    ],
)
def test_intel_positions_divide_the_plane_or_a_padded_row(
    engine, dtype, channels, plane, row_gap, positions
):
    wider = sources(channels, dtype, "nChw16c", (2, None, plane[0], plane[1] + row_gap))
    srcs = [src.submemory((*src.dims[:2], *plane), (0,) * 4) for src in wider]
    pd = dnn.ConcatDesc(ocloc.pretend(engine, ocloc.GPUS["dg2"]), srcs, 1, joined(srcs, "nChw16c"))
    assert pd.impl == "intel:concat:blocked"
    lines = feature_lines(pd._state.lowerings[0].problem)
    bits = srcs[0].dtype.bits
    assert spatial_tile(lines, lines.runs[0], bits, channels[0] % 16 == 0) == positions


@ocloc.needs_ocloc
@pytest.mark.parametrize(
    "case",
    [
        ("tgllp", "f32", "b_fs_yx_fsv16", (13, 1024, 67)),
        ("dg2", "f16", "b_fs_yx_fsv16", (13, 1024, 67)),
        ("dg2", "u8", "b_fs_yx_fsv16", (1024, 13)),
        ("pvc", "s8", "b_fs_yx_fsv32", (13, 1024, 67)),
    ],
)
def test_the_blocked_kernel_compiles_for_intel_gpus(engine, case):
    pd = blocked_on(engine, *case)
    assert pd.impl == "intel:concat:blocked"
    ocloc.check_compiles_without_spills(pd)


@pytest.mark.skipif(not ptxas.IS_AVAILABLE, reason="clang-15 and ptxas are not installed")
def test_the_shifting_kernel_keeps_its_vectors_in_registers(engine, tmp_path):
    srcs = sources((13, 1024, 67), "s8", "nChw16c", (64, None, 56, 56))
    engine = ocloc.pretend(engine, ptxas.nvidia_facts(90))
    [text] = ocloc.program_texts(dnn.ConcatDesc(engine, srcs, 1, joined(srcs, "nChw16c")))
    assert " 0 bytes stack frame" in ptxas.assemble(text, 90, tmp_path)
