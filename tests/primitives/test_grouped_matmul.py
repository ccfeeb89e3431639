"""The grouped matmul on every kernel that takes it, against float64."""

import re

import numpy as np
import ptxas
import pytest
from grouped_harness import CASES, check_grouped, grouped, run_grouped
from harness import assert_within, gemm_error, random_arguments

import dnnpy as dnn
from dnnpy import RUNTIME, Attr, Quant
from dnnpy import MemoryDesc as Desc
from dnnpy.post_ops import Binary, Glu, Sum
from dnnpy.primitives.base.descriptor import lowerings_of, with_facts


def every_kernel(engine, problem):
    for impl in dnn.GroupedMatmulDesc(engine, **problem).impls:
        yield dnn.GroupedMatmulDesc(engine, **problem, impl=impl)


@pytest.mark.parametrize("name", CASES)
def test_every_kernel(stream, rng, name):
    problem, sizes = CASES[name]
    for pd in every_kernel(stream.engine, problem):
        try:
            check_grouped(pd, stream, rng, sizes)
        except AssertionError as error:
            error.add_note(f"kernel: {pd.impl}")
            raise


@pytest.mark.parametrize("name", ["u4, few rows", "u4 gated"])
def test_no_offsets_reach_outside_the_tensors(stream, rng, name):
    """The guards round src and weights hold NaN, and those round dst are compared."""
    problem, _ = CASES[name]
    low, high, m = -(2**31), 2**31 - 1, problem["src"].dims[0]
    for pd in every_kernel(stream.engine, problem):
        values = random_arguments(rng, pd.args)
        for offsets in ([high] * 7, [low] * 7, [m, 0] * 3 + [m], [3, -1, high, low, 5, m + 1, 2]):
            assert np.isfinite(run_grouped(pd, stream, values | {"offsets": offsets})).all()


def test_one_primitive_serves_any_rows_and_loads(stream, rng):
    pd = dnn.GroupedMatmulDesc(stream.engine, **grouped(RUNTIME, 4, 64, 64, "f16:u4:f16", group=32))
    for sizes in ([0, 1, 0, 0], [0, 0, 0, 0], [70, 0, 0, 3]):
        m = sum(sizes) + 2
        check_grouped(pd, stream, rng, sizes, dict.fromkeys(("src", "dst"), Desc((m, 64), "f16")))


def test_an_operand_that_could_be_either_goes_by_the_row(stream, rng):
    problem = grouped(3, 3, 8, 8, "f32:f32:f32", post_ops=[Binary("mul", Desc((3, 1), "f32"))])
    check_grouped(dnn.GroupedMatmulDesc(stream.engine, **problem), stream, rng, [0, 3, 0])


def test_any_keeps_each_arguments_rank(engine):
    problem = grouped(5, 3, 64, 64, "f16:u4:f16", group=32)
    loose = {"dst": Desc((5, 64), "f16", "any"), "bias": Desc((3, 64), "f32", "any")}
    args = dnn.GroupedMatmulDesc(engine, **problem | loose).args
    assert (args["dst"], args["bias"]) == (Desc((5, 64), "f16"), Desc((3, 64), "f32"))
    assert (args["offsets"], args["weights_scales"].dims) == (Desc((3,), "s32"), (3, 2, 64))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weights": Desc((8, 6), "f16")}, dnn.InvalidArguments, r"\[M, K\], \[G, K, N\]"),
        ({"src": Desc((5, 7), "f16")}, dnn.InvalidArguments, "K is 7 in src but 8"),
        ({"dst": Desc((4, 6), "f16")}, dnn.InvalidArguments, r"dst must be \(5, 6\)"),
        ({"bias": Desc((1, 6), "f32")}, dnn.InvalidArguments, r"not \(3, 6\)"),
        ({"attr": Attr({"src": Quant(0b100)})}, dnn.InvalidArguments, "names axis 2"),
        ({"attr": Attr(dropout=True)}, dnn.Unimplemented, "dropout"),
        ({"dst": Desc((5, 6), "u4")}, dnn.Unimplemented, "u4"),
    ],
)
def test_bad_problems_are_named(engine, change, error, message):
    with pytest.raises(error, match=message):
        dnn.GroupedMatmulDesc(engine, **grouped(5, 3, 8, 6) | change)


def along_k(m, g, k, n, types="f16:f16:f32", tags="ba:ab:abc", **attr):
    shapes = {"src": (m, k), "weights": (k, n), "dst": (g, m, n)}
    described = zip(shapes.items(), types.split(":"), tags.split(":"), strict=True)
    descs = {name: Desc(dims, dtype, tag) for (name, dims), dtype, tag in described}
    return descs | {"attr": Attr(**attr)}


def check_along_k(pd, stream, values, offsets, descs=None):
    result = run_grouped(pd, stream, values | {"offsets": offsets}, descs)
    src, weights = (values[name].astype(np.float64) for name in ("src", "weights"))
    ends = np.clip(offsets, 0, len(weights))
    for g, part in enumerate(map(slice, (0, *ends[:-1]), ends)):
        left, right = src[:, part], weights[part]
        error = gemm_error(left, right, pd.args["src"].dtype, pd.attr)
        own = {name: values[name][g] for name in values if name.startswith(("post_op", "dst"))}
        assert_within(result[g], left @ right, error, own, pd.attr, pd.args["dst"].dtype)


@pytest.mark.parametrize(
    "problem",
    [
        along_k(70, 7, 640, 75, post_ops=[Binary("mul", Desc((7, 1, 1), "f32")), Sum()]),
        along_k(9, 7, 640, 48, "bf16:bf16:bf16", "ab:ba:acb"),
        along_k(20, 7, 645, 64, "s8:s4:s32", "any:any:any"),
    ],
    ids=["as oneDNN lays it out", "contiguous along K", "integers"],
)
def test_groups_along_k_with_any_offsets(stream, rng, problem):
    low, high = -(2**31), 2**31 - 1
    rising = [0, 3, 3, 32, 32, 333, 631]
    for pd in every_kernel(stream.engine, problem):
        values = random_arguments(rng, pd.args)
        for offsets in (rising, [high] * 7, [low] * 7, [37, -1, high, low, 5, 646, 2]):
            check_along_k(pd, stream, values, offsets)


def test_a_nan_stays_in_its_group_along_a_runtime_k(stream, rng):
    for pd in every_kernel(stream.engine, along_k(5, 3, RUNTIME, 8, "f32:f32:f32")):
        for k in (12, 150):
            descs = {"src": Desc((5, k), "f32", "ba"), "weights": Desc((k, 8), "f32")}
            values = random_arguments(rng, {**pd.args, **descs})
            for poisoned in (2, 7):  # either side of group 1
                values["src"][:, poisoned] = values["weights"][poisoned] = np.nan
            result = run_grouped(pd, stream, values | {"offsets": [3, 7, 8]}, descs)
            exact = values["src"][:, 3:7].astype(np.float64) @ values["weights"][3:7]
            np.testing.assert_allclose(result[1], exact, atol=1e-5)
            assert np.isnan(result[::2]).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dst": Desc((3, 5, 7), "f32")}, r"dst must be \(3, 5, 6\)"),
        ({"bias": Desc((3, 6), "f32")}, "take no bias"),
        ({"attr": Attr({"weights": Quant()})}, "scales for no argument"),
        ({"dst": Desc((3, 5, 3), "f32"), "attr": Attr(post_ops=[Glu("relu")])}, "Glu"),
    ],
)
def test_bad_groups_along_k_are_named(engine, change, message):
    with pytest.raises(dnn.InvalidArguments, match=message):
        dnn.GroupedMatmulDesc(engine, **along_k(5, 3, 8, 6) | change)


def on_nvidia(engine, sm, problem):
    return lowerings_of(
        with_facts(dnn.GroupedMatmulDesc(engine, **problem), ptxas.nvidia_facts(sm))
    )[0]


@pytest.mark.skipif(not ptxas.IS_AVAILABLE, reason="needs clang-15, libclc-15 and ptxas")
@pytest.mark.parametrize(
    ("sm", "impl", "problem"),
    [
        (90, "mma_decode", grouped(128, 128, 2048, 768, "bf16:u4:bf16", group=128)),
        (90, "mma_decode", grouped(32, 8, 4096, 14336, "bf16:bf16:bf16")),
        (90, "wgmma", grouped(8192, 8, 4096, 14336, "bf16:bf16:bf16")),
        (90, "wgmma", grouped(32768, 128, 2048, 768, "bf16:u4:bf16", group=128)),
        (80, "mma", CASES["u4 gated"][0]),
    ],
)
def test_nvidias_kernels_take_it_in_one_launch_without_spills(engine, sm, impl, problem, tmp_path):
    lowering = on_nvidia(engine, sm, problem)
    assert lowering.impl == f"nvidia:gemm:{impl}"
    (text,) = ptxas.programs(lowering)
    report = ptxas.assemble(text, sm, tmp_path, for_cuda=True)
    assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}, report
    assert "serialized" not in report
