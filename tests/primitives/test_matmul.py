"""Problems that each show one feature, against float64 numpy."""

import pytest
from harness import BINARY, ELTWISE, check_every_matmul_kernel, check_matmul
from matmul_harness import check_main_kernels, main_kernels

import dnnpy as dnn
from dnnpy import RUNTIME, Attr, Quant
from dnnpy import MemoryDesc as Desc
from dnnpy.post_ops import Binary, Eltwise, Prelu, Select, Sum


def problem(m, k, n, types="f32:f32:f32", tags=(None, None, None), **more):
    dims = ((m, k), (k, n), (m, n))
    descs = [Desc(*each) for each in zip(dims, types.split(":"), tags, strict=True)]
    return dict(zip(("src", "weights", "dst"), descs, strict=True)) | more


def test_the_example_of_the_readme(stream, rng):
    attr = Attr(
        scales={"weights": Quant(mask=0b110, groups=(128, 1), dtype="f16")},
        zero_points={"weights": Quant(axes=(1, 2), groups=(128, 1), dtype="u4")},
        post_ops=[Eltwise("swish", alpha=1.0), Binary("mul", Desc((4, 1, 192), "f16"))],
    )
    descs = {
        "src": Desc((4, 1, 512), "f16"),
        "weights": Desc((1, 512, 192), "u4", "any"),
        "dst": Desc((4, 1, 192), "f16"),
    }
    pd = dnn.MatmulDesc(stream.engine, **descs, attr=attr)
    assert pd.nested.args["src"].dims == (4, 512)
    assert pd.args["weights"].dims == (1, 512, 192) and not pd.args["weights"].is_any
    assert check_every_matmul_kernel(stream, rng, **descs, attr=attr)[-1] == "generic:gemm:ref"


@pytest.mark.parametrize(
    "types",
    [
        "f64:f64:f64", "f16:f16:f16", "bf16:bf16:f32", "u8:s8:s32", "s8:u4:f16", "s32:s8:s32",
        "f8_e4m3:f8_e5m2:f8_e5m2", "f4_e2m1:f4_e2m1:bf16", "f32:s4:s8", "s4:f16:u4",
        "bf16:f8_e4m3:f4_e2m1", "f32:f64:f16",
    ],
)  # fmt: skip
def test_types_mix_freely(stream, rng, types):
    check_main_kernels(stream, rng, **problem(5, 37, 19, types))


@pytest.mark.parametrize("tags", [("ba", "ba", "ba"), ("Ab4a", "BA4a8b2a", "AB4a4b")])
@pytest.mark.parametrize("types", ["f32:f32:f32", "f16:u4:s4"])
def test_layouts(stream, rng, tags, types):
    check_main_kernels(stream, rng, **problem(7, 21, 13, types, tags))


def test_strides_offsets_and_misaligned_buffers(stream, rng):
    pd = dnn.MatmulDesc(
        stream.engine,
        Desc((9, 80), "f16").submemory((6, 64), (2, 3)),
        Desc((64, 32), "s4", strides=(1, 67)),
        Desc((6, 32), "f16", strides=(40, 1)),
    )
    check_matmul(pd, stream, rng, misalign=1)


def test_a_descriptors_own_misaligned_offset_is_known_before_the_call(stream, rng):
    """So `.impls` lists no kernel that would refuse the call, and the call compiles nothing."""
    weights = Desc((32, 48), "u4").submemory((32, 40), (0, 3))
    descs = problem(5, 32, 40, "u8:u4:f32") | {"weights": weights}
    for pd in main_kernels(stream.engine, descs):
        pd.create()
        built = stream.engine.programs_built
        check_matmul(pd, stream, rng)
        assert stream.engine.programs_built == built


@pytest.mark.parametrize(
    ("src", "weights", "dst"),
    [
        ((2, 1, 4, 8), (1, 3, 8, 5), (2, 3, 4, 5)),
        ((2, 1) * 5 + (3, 4), (1, 2) * 5 + (4, 2), (2,) * 10 + (3, 2)),
        ((0, 4, 8), (1, 8, 5), (0, 4, 5)),
        ((4, 0), (0, 5), (4, 5)),
    ],
)
def test_broadcast_and_zero_extents(stream, rng, src, weights, dst):
    bias = Desc((1,) * (len(dst) - 1) + dst[-1:], "f32")
    descs = {"src": Desc(src, "f32"), "weights": Desc(weights, "f32"), "dst": Desc(dst, "f32")}
    check_main_kernels(stream, rng, **descs, bias=bias, attr=Attr(post_ops=[Eltwise("abs")]))


@pytest.mark.parametrize("types", ["u8:s4:s8", "bf16:u8:f32"])
def test_parameters_on_every_argument_with_partial_groups(stream, rng, types):
    attr = Attr(
        scales={
            "src": Quant(3, (2, 16), "f16"),
            "weights": Quant(3, (24, 4), "e8m0"),
            "dst": Quant(2, dtype="bf16"),
        },
        zero_points={
            "src": Quant(2, (1, 32), "u8"),
            "weights": Quant(3, (24, 1), "s4" if types[0] == "u" else "f16"),
            "dst": Quant(1),
        },
    )
    check_main_kernels(stream, rng, **problem(5, 70, 18, types), attr=attr)


def test_precomputed_reductions(stream, rng):
    attr = Attr(
        scales={"src": Quant(3, (1, 32), "f16"), "weights": Quant(2)},
        zero_points={"src": Quant(), "weights": Quant(3, (64, 1), "u8")},
        precomputed_reductions={"src": Quant(3, (1, 32))},
    )
    check_main_kernels(stream, rng, **problem(6, 128, 24, "s8:u8:f32"), attr=attr)


@pytest.mark.parametrize("alg", ELTWISE)
def test_eltwise(stream, rng, alg):
    positive = [Eltwise("abs"), Eltwise("linear", 1, 0.1)] * (alg in ("log", "sqrt", "pow"))
    attr = Attr(post_ops=[*positive, Eltwise(alg, 0.75, 1.5)])
    check_matmul(dnn.MatmulDesc(stream.engine, **problem(9, 6, 19), attr=attr), stream, rng)


@pytest.mark.parametrize("alg", BINARY)
def test_binary(stream, rng, alg):
    attr = Attr(post_ops=[Eltwise("round"), Binary(alg, Desc((1, 19), "s4"))])
    check_matmul(dnn.MatmulDesc(stream.engine, **problem(9, 6, 19), attr=attr), stream, rng)


def test_a_chain_of_32_post_ops(stream, rng):
    chain = [
        Sum(0.5, 1),
        Prelu(3),
        Select(Desc((5, 1), "bf16"), Desc((1, 11), "s8")),
        Binary("add", Desc((5, 11), "f16", "ba")),
    ]
    check_main_kernels(stream, rng, **problem(5, 9, 11), attr=Attr(post_ops=chain * 8))


def test_runtime_extents_and_strides(stream, rng):
    def descs(batch, m, k, n):
        return {
            "src": Desc((batch, m, k), "f32"),
            "weights": Desc((batch, k, n), "f32", "acb"),
            "bias": Desc((1, 1, n), "f32"),
            "dst": Desc((batch, m, n), "f32"),
        }

    pd = dnn.MatmulDesc(stream.engine, **descs(*[RUNTIME] * 4))
    pd.create()
    built = stream.engine.programs_built
    for shape in [(2, 3, 5, 7), (1, 1, 1, 1), (3, 40, 17, 1), (2, 0, 3, 3)]:
        check_matmul(pd, stream, rng, descs(*shape))
    assert stream.engine.programs_built == built
    check_matmul(pd, stream, rng, descs(2, 3, 0, 4))
    check_matmul(pd, stream, rng, descs(2, 3, 4, 5) | {"weights": Desc((1, 4, 5), "f32", "acb")})


def test_side_tensors_follow_runtime_extents(stream, rng):
    def problem(batch, m, n):
        dst = Desc((batch, m, n), "f32")
        attr = Attr(
            scales={"src": Quant(1), "weights": Quant(6, (4, 2))},
            post_ops=[Binary("add", Desc(dst.dims, "f16", "any")), Prelu(6), Sum()],
        )
        return Desc((batch, m, 8), "f32"), Desc((1, 8, n), "s8"), dst, None, attr

    pd = dnn.MatmulDesc(stream.engine, *problem(RUNTIME, RUNTIME, RUNTIME), impl="ref")
    for shape in [(2, 3, 5), (1, 1, 1), (3, 1, 2), (1, 4, 9)]:
        actual = dnn.MatmulDesc(stream.engine, *problem(*shape), impl="ref").args
        check_matmul(pd, stream, rng, actual)


def test_a_runtime_fold_is_checked_at_each_call(stream, rng):
    def descs(batch, rows):
        return {"src": Desc((batch, rows, 16), "f32"), "dst": Desc((batch, rows, 8), "f32")}

    pd = dnn.MatmulDesc(stream.engine, weights=Desc((1, 16, 8), "f32"), **descs(RUNTIME, RUNTIME))
    assert pd.nested.args["src"].dims == (RUNTIME, 16)
    check_matmul(pd, stream, rng, descs(3, 2))
    for rows in (1, 2):
        part = Desc((3, 5, 16), "f32").submemory((3, rows, 16), (0, 1, 0))
        check_matmul(pd, stream, rng, descs(3, rows) | {"src": part})
