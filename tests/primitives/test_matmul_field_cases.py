"""Kinds of fault that users of similar libraries have met, each on every kernel that accepts it."""

import hashlib
from pathlib import Path

import numpy as np
import pytest
from harness import random_arguments
from matmul_harness import assert_every_kernel_gives, check_main_kernels, each_kernel, matmul
from runtime_harness import run_python

import dnnpy as dnn
from dnnpy import Attr, Quant
from dnnpy import MemoryDesc as Desc
from dnnpy.post_ops import Binary, Eltwise, Sum

GROUPS_OF_128 = {"weights": Quant(3, (128, 1), "f16")}


def test_a_group_sum_beyond_f16_is_scaled_before_it_is_narrowed(stream):
    values = {"src": 100, "weights": 7, "weights_scales": 1 / 64}
    for m in range(1, 66):
        problem = matmul(f"{m}x128:128x16", "f16:s4:f16", ":any:", scales=GROUPS_OF_128)
        assert_every_kernel_gives(stream, problem, values, dst=1400)


def digests_of_twenty_runs(stream):
    """An f32 dst shows every change in the order of a sum."""
    problem = matmul("1x8192:8192x512", "f16:u4:f32", ":any:", scales=GROUPS_OF_128)
    lines = set()
    for pd in each_kernel(stream.engine, problem):
        values = random_arguments(np.random.default_rng(2), pd.args)
        args = {n: dnn.Memory.from_numpy(stream.engine, values[n], d) for n, d in pd.args.items()}
        for _ in range(20):
            args["dst"].write(stream, np.full((1, 512), np.nan))
            pd.create().execute(stream, **args)
            result = args["dst"].numpy()
            assert np.isfinite(result).all()
            lines.add(f"{pd.impl} {hashlib.sha256(result).hexdigest()}")
    return sorted(lines)


def test_a_long_sum_has_the_same_bits_in_every_run_and_process(stream):
    here = digests_of_twenty_runs(stream)
    assert len(here) == len({line.split()[0] for line in here})
    script = f"from {__name__} import *; print(digests_of_twenty_runs(dnn.Stream(dnn.Engine())))"
    assert run_python(script, cwd=Path(__file__).parent) == str(here)


def test_gelu_tanh_of_large_magnitudes(stream):
    """Nine columns meet both the vector and the scalar epilogue."""
    problem = matmul("5x8:8x9", "f16:f16:f16", ":any:", post_ops=[Eltwise("gelu_tanh")])
    src = np.pad([[-100], [-14], [0], [12], [100]], ((0, 0), (0, 7)))
    expected = [[0], [0], [0], [12], [100]]
    assert_every_kernel_gives(stream, problem, {"src": src, "weights": 1}, dst=expected)


@pytest.mark.parametrize(("types", "post_ops"), [("f32:f32:f32", []), ("bf16:u4:f16", [Sum(0)])])
def test_nan_in_the_old_dst_does_not_leak(stream, types, post_ops):
    problem = matmul("3x7:7x5", types, ":any:", post_ops=post_ops)
    assert_every_kernel_gives(stream, problem, {"src": 1, "weights": 1, "dst": np.nan}, dst=7)


def test_infinities_and_nans_reach_only_their_own_rows_and_columns(stream):
    """A kernel that pads its tiles with zeros must not multiply them by these."""
    src, weights = np.ones((9, 37)), np.ones((37, 11))
    src[0, -1], src[2, 0], src[4, 5] = np.inf, -np.inf, np.nan
    weights[-1, 3], weights[0, -1] = np.inf, np.nan
    with np.errstate(invalid="ignore"):
        expected = (src[:, :, None] * weights).sum(axis=1)
    problem = matmul("9x37:37x11", "f16:f16:f32", ":any:")
    assert_every_kernel_gives(stream, problem, {"src": src, "weights": weights}, dst=expected)


def test_a_fully_connected_layer_takes_zero_points(stream):
    attr = Attr(scales={"src": Quant(), "weights": Quant(1)}, zero_points={"src": Quant()})
    problem = {
        "src": Desc((3, 30), "u8"),
        "weights": Desc((50, 30), "s8"),
        "dst": Desc((3, 50), "f32"),
        "attr": attr,
    }
    channels = np.arange(1, 51)
    values = {"src": 130, "src_zero_points": 128, "src_scales": 0.5, "weights": 1}
    values["weights_scales"] = channels[:, None]
    assert_every_kernel_gives(stream, problem, values, dnn.FullyConnectedDesc, dst=30 * channels)


@pytest.mark.parametrize("dtype", ["f32", "s32"])
def test_bias_is_never_scaled(stream, dtype):
    scales = {"src": Quant(), "weights": Quant()}
    problem = matmul("1x16:16x4", "u8:s8:f32", bias=Desc((1, 4), dtype), scales=scales)
    values = {"src": 1, "weights": 1, "src_scales": 0.5, "weights_scales": 0.5, "bias": 8}
    assert_every_kernel_gives(stream, problem, values, dst=12)


def test_sum_reads_the_old_dst_as_its_own_type(stream):
    problem = matmul("2x1:1x9", "u8:s8:u8", post_ops=[Sum(1.5, dtype="s8")])
    assert_every_kernel_gives(stream, problem, {"src": 10, "weights": 2, "dst": 0xFC}, dst=14)


@pytest.mark.parametrize("tags", ["::", ":any:"])
def test_odd_n_and_k(stream, tags):
    problem = matmul("2x33:33x7", "f16:s4:f16", tags, scales={"weights": Quant()})
    values = {"src": 1, "weights": np.arange(7) - 3, "weights_scales": 1}
    assert_every_kernel_gives(stream, problem, values, dst=33 * (np.arange(7) - 3))
    assert "generic:gemm:tiled" in dnn.MatmulDesc(stream.engine, **problem).impls


def test_the_batch_broadcasts_from_either_operand(stream, rng):
    types = "f16:f16:f32"
    batch = np.arange(1, 5).reshape(4, 1, 1)
    values = {"src": 1, "weights": batch}
    assert_every_kernel_gives(stream, matmul("1x2x3:4x3x5", types), values, dst=3 * batch)
    check_main_kernels(stream, rng, **matmul("2x1x40x20:1x1x20x40", types))


def test_a_post_op_or_a_dst_type_keeps_the_kernel(stream, rng):
    multiply = [Binary("mul", Desc((6, 1, 1), "f32"))]
    int8 = {"shapes": "6x200x16:6x16x200", "types": "s8:s8:f32"}
    int4 = {"shapes": "1x4096:4096x4096", "tags": ":any:", "scales": GROUPS_OF_128}
    for plain, changed in (
        (matmul(**int8), matmul(**int8, post_ops=multiply)),
        (matmul(**int4, types="f16:u4:f16"), matmul(**int4, types="f16:u4:f32")),
    ):
        impl = dnn.MatmulDesc(stream.engine, **plain).impl
        assert dnn.MatmulDesc(stream.engine, **changed).impl == impl != "generic:gemm:ref"
    check_main_kernels(stream, rng, **matmul(**int8, post_ops=multiply))
