"""Weights with super-scales, mins or a codebook."""

import pickle

import numpy as np
import pytest
from harness import check_every_matmul_kernel, check_matmul
from matmul_harness import each_kernel, matmul, run

import dnnpy as dnn
from dnnpy import RUNTIME, MemoryDesc, Quant

CODEBOOK = np.random.default_rng(0).normal(size=16).astype(np.float32)


def along_k(group, dtype, tag=None):
    return {"weights": Quant(0b11, (group, 1), dtype, tag=tag)}


Q4_K = {
    "scales": along_k(32, "u8", "any"),
    "super_scales": along_k(256, "f16", "any"),
    "mins": along_k(32, "u8", "any"),
    "super_mins": along_k(256, "f16", "any"),
}
EVERYTHING = {
    "scales": {"src": Quant(0b11, (1, 12)), **along_k(6, "s4")},
    "zero_points": {"src": Quant(), **along_k(12, "f16")},
    "super_scales": {"weights": Quant(0b10)},
    "mins": {"weights": Quant(0b11, (9, 2), "bf16")},
    "codebooks": {"weights": CODEBOOK},
}
CASES = {
    "Q4_K": matmul("3x512:512x40", "f32:u4:f32", ":any:", **Q4_K),
    "few columns": matmul("21x50:50x3", "s8:u4:f32", **EVERYTHING),
    "NVFP4": matmul(
        "2x64:64x24",
        "bf16:f4_e2m1:f32",
        scales=along_k(16, "f8_e4m3"),
        super_scales={"weights": Quant()},
    ),
    "scales by column": matmul(
        "2x40:40x9", "u8:s8:f32", scales={"weights": Quant(0b10)}, mins={"weights": Quant()}
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_every_kernel_that_accepts_is_right(stream, rng, case):
    impls = check_every_matmul_kernel(stream, rng, **CASES[case])
    assert {f"generic:gemm:{name}" for name in ("dot", "gemv", "tiled", "ref")} <= set(impls)


def test_a_codebook_is_read_exactly(stream):
    codes = np.arange(16 * 16).reshape(16, 16) * 7 % 16
    problem = matmul("16x16:16x16", "f32:u4:f32", codebooks={"weights": CODEBOOK})
    for pd in each_kernel(stream.engine, problem):
        result = run(pd, stream, src=np.eye(16), weights=codes)["dst"]
        np.testing.assert_array_equal(result, CODEBOOK[codes], pd.impl)


def test_batches_fold_around_the_parameters(stream, rng):
    quant = {"weights": Quant(0b110, (16, 1), "f16")}
    problem = matmul("2x3x32:1x32x8", "f32:u4:f32", mins=quant, codebooks={"weights": CODEBOOK})
    pd = dnn.MatmulDesc(stream.engine, **problem)
    assert pd.nested.args["src"].dims == (6, 32)
    check_matmul(pd, stream, rng)


def test_a_layer_takes_them_by_its_own_axes(engine):
    attr = dnn.Attr(mins={"weights": Quant(0b11, (1, 32))}, codebooks={"weights": CODEBOOK})
    src, dst = MemoryDesc((RUNTIME, 64), "f32"), MemoryDesc((RUNTIME, 8), "f32")
    pd = dnn.FullyConnectedDesc(engine, src, MemoryDesc((8, 64), "u4", "any"), dst, attr=attr)
    assert pd.args["weights_mins"].dims == (8, 2)


def test_the_attr_is_a_value():
    attr = dnn.Attr(**EVERYTHING)
    assert pickle.loads(pickle.dumps(attr)) == attr != dnn.Attr(**EVERYTHING | {"mins": None})
    assert "codebooks=" in repr(attr) and repr(dnn.Attr()).endswith("scratchpad='library')")


@pytest.mark.parametrize(
    ("types", "fields", "message"),
    [
        ("f32:u4:f32", {"scales": along_k(4, "u8")}, "dtype=u8 is not allowed"),
        ("f32:u4:f32", {"mins": along_k(4, "u8")}, "dtype=u8 is not allowed"),
        ("f32:u4:f32", Q4_K | {"super_mins": along_k(4, "u8")}, "dtype=u8 is not allowed"),
        ("f32:u4:f32", {"super_scales": along_k(4, "f16")}, r"needs scales\['weights'\]"),
        ("f32:u4:f32", {"mins": {"src": Quant()}}, "takes mins for weights"),
        ("f32:s4:f32", {"codebooks": {"weights": CODEBOOK}}, "needs u4 weights, not s4"),
        ("f32:u4:f32", {"codebooks": CODEBOOK}, "must map argument names"),
        ("f32:u4:f32", {"codebooks": {"weights": CODEBOOK[1:]}}, "must be 16 finite"),
        ("f32:u4:f32", {"codebooks": {"weights": [1e39] * 16}}, "must be 16 finite"),
        ("f32:u4:f32", {"codebooks": {"weights": ["1"] * 16}}, "must be 16 finite"),
    ],
)
def test_mistakes_are_named(engine, types, fields, message):
    with pytest.raises(dnn.InvalidArguments, match=message):
        dnn.MatmulDesc(engine, **matmul("2x8:8x8", types, **fields))


def test_other_primitives_refuse_them(engine):
    desc = MemoryDesc((4, 8), "u4")
    with pytest.raises(dnn.InvalidArguments, match="takes codebooks for no argument"):
        dnn.ReorderDesc(engine, desc, desc, dnn.Attr(codebooks={"src": CODEBOOK}))
