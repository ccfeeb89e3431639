"""Every code of every small type, on the host and on the device, against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
from harness import raw_bytes, rounded
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from matmul_harness import (
    assert_every_kernel_gives,
    assert_main_kernels_give,
    main_kernels,
    matmul,
    run,
)

import dnnpy as dnn
from dnnpy import MemoryDesc as Desc

NUMPY_TYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f8_e5m2": ml_dtypes.float8_e5m2,
    "f8_e4m3": ml_dtypes.float8_e4m3fn,
    "f4_e2m1": ml_dtypes.float4_e2m1fn,
    "e8m0": ml_dtypes.float8_e8m0fnu,
    "s8": np.int8,
    "u8": np.uint8,
    "s4": ml_dtypes.int4,
    "u4": ml_dtypes.uint4,
}
every_type = pytest.mark.parametrize("dtype", NUMPY_TYPES)
pytestmark = pytest.mark.filterwarnings("ignore:invalid value encountered in cast")


def every_code(dtype):
    bits = dnn.DType(dtype).bits
    return np.arange(2**bits).astype(np.uint16 if bits == 16 else np.uint8)


def every_value(dtype):
    return every_code(dtype).view(NUMPY_TYPES[dtype]).astype(np.float32)


def hard_to_round(dtype):
    """Each value, each tie and the floats beside it, and what lies beyond the range."""
    values = np.unique(every_value(dtype).astype(np.float64))
    values = values[np.isfinite(values)]
    values = np.concatenate([[2 * values[0] - values[1]], values, [2 * values[-1] - values[-2]]])
    with np.errstate(over="ignore"):
        points = np.concatenate([values, (values[1:] + values[:-1]) / 2]).astype(np.float32)
    special = np.float32([np.nan, np.inf, -np.inf, -0.0, 3e38, -3e38, 1e-45, 1e10, -1e10])
    beside = [np.nextafter(points, np.float32(side)) for side in (-np.inf, np.inf)]
    return np.concatenate([points, *beside, special])


def assert_same_values(actual, expected, message=""):
    """Zeros must have the same sign too."""
    np.testing.assert_array_equal(actual, expected, message)
    zeros = expected == 0
    np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]), message)


def assert_reorders_give(stream, values, src_type, dst_type, expected):
    problem = {"src": Desc(values.shape, src_type), "dst": Desc(values.shape, dst_type)}
    for pd in main_kernels(stream.engine, problem, dnn.ReorderDesc):
        assert_same_values(run(pd, stream, src=values)["dst"], expected, pd.impl)


@every_type
def test_the_host_stores_each_value_as_its_code(engine, dtype):
    codes, values = every_code(dtype), every_value(dtype)
    codes, values = codes[~np.isnan(values)], values[~np.isnan(values)]
    memory = dnn.Memory.from_numpy(engine, values, Desc(values.shape, dtype))
    stored = codes[0::2] + 16 * codes[1::2] if len(codes) == 16 else codes.view(np.uint8)
    np.testing.assert_array_equal(raw_bytes(memory), stored)
    assert memory.numpy().dtype == NUMPY_TYPES[dtype]
    assert_same_values(memory.numpy().astype(np.float32), values)


@every_type
def test_the_device_decodes_every_code(stream, dtype):
    values = every_code(dtype).view(NUMPY_TYPES[dtype])
    assert_reorders_give(stream, values, dtype, "f32", every_value(dtype))


@every_type
def test_the_device_rounds_as_ml_dtypes_does(stream, dtype):
    values = hard_to_round(dtype)
    values = np.resize(values, -(-len(values) // 64) * 64)
    expected = rounded(values, dtype) + 0 if dnn.DType(dtype).is_integer else rounded(values, dtype)
    if dtype == "e8m0":  # ml_dtypes 0.5 rounds these up, though the least value is nearer.
        expected[(values > 0) & (values < 1.5 * 2.0**-127)] = 2.0**-127
    assert_reorders_give(stream, values, "f32", dtype, expected)


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f8_e4m3", "s8"])
def test_a_gemm_rounds_as_ml_dtypes_does(stream, dtype):
    """The values come in as the bias, and meet the conversions of eight lanes."""
    bias = hard_to_round(dtype)
    bias = np.resize(bias, (-(-len(bias) // 264), 264))
    problem = matmul(f"{len(bias)}x8:8x264", f"f16:f16:{dtype}", ":any:", Desc(bias.shape, "f32"))
    values = {"src": 0, "weights": 0, "bias": bias}
    assert_main_kernels_give(stream, problem, values, dst=rounded(bias, dtype))


@pytest.mark.parametrize("dtype", ["f8_e5m2", "f8_e4m3", "f4_e2m1", "s8", "u8", "s4", "u4"])
def test_a_gemm_decodes_every_finite_weight(stream, dtype):
    weights = np.resize(np.nan_to_num(every_value(dtype), posinf=0, neginf=0), (32, 33))[:, :32]
    problem = matmul("32x32:32x32", f"bf16:{dtype}:f32", ":any:")
    assert_main_kernels_give(stream, problem, {"src": np.eye(32), "weights": weights}, dst=weights)


def test_s32_saturates_and_nan_gives_zero(stream):
    values = np.float32([np.nan, np.inf, -np.inf, 2**31, -(2**31), 2147483520, 0.5, 1.5, -2.5])
    expected = np.float64([0, 2**31 - 1, -(2**31), 2**31 - 1, -(2**31), 2147483520, 0, 2, -2])
    assert_reorders_give(stream, values, "f32", "s32", expected)


@pytest.mark.parametrize(("dtype", "bits"), [("f16", 11), ("bf16", 8), ("f8_e4m3", 4)])
def test_f64_is_rounded_once(stream, dtype, bits):
    """Through f32, the first value would become a tie and then round down."""
    if not stream.engine._backend.facts.has_f64:
        pytest.skip("needs cl_khr_fp64")
    tie = 1 + 2.0**-bits
    values = np.array([tie + 2.0**-40, tie, tie - 2.0**-40])
    assert_reorders_give(stream, values, "f64", dtype, np.array([2 * tie - 1, 1, 1]))


def test_four_bit_values_pack_low_nibble_first(engine):
    memory = dnn.Memory.from_numpy(engine, [1, -2, 3], Desc((3,), "s4"))
    assert raw_bytes(memory).tobytes() == b"\xe1\x03"


@pytest.mark.parametrize(("tag", "other"), [("ab", "ba"), ("ba", "ab")])
def test_odd_four_bit_rows_follow_each_other_with_no_padding(stream, tag, other):
    values = np.arange(-4, 5).reshape(3, 3)
    stored = {"ab": b"\xdc\xfe\x10\x32\x04", "ba": b"\xfc\xd2\x30\x1e\x04"}
    memory = dnn.Memory.from_numpy(stream.engine, values, Desc((3, 3), "s4", tag))
    assert raw_bytes(memory).tobytes() == stored[tag]
    problem = {"src": memory.desc, "dst": Desc((3, 3), "s4", other)}
    assert_every_kernel_gives(stream, problem, {"src": values}, dnn.ReorderDesc, dst=values)


@given(st.sampled_from(["s4", "u4", "f4_e2m1"]), st.data())
def test_four_bit_element_i_lies_in_byte_i_over_two(engine, dtype, data):
    shape = data.draw(st.tuples(st.integers(1, 5), st.integers(1, 5)))
    codes = data.draw(arrays(np.uint8, shape, elements=st.integers(0, 15)))
    values = every_value(dtype)[codes]
    raw = raw_bytes(dnn.Memory.from_numpy(engine, values, Desc(shape, dtype)))
    index = np.arange(codes.size)
    np.testing.assert_array_equal(raw[index // 2] >> index % 2 * 4 & 15, codes.ravel())


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("s4", 8), ("s4", -9), ("u4", 16), ("u4", -1), ("u8", 256), ("s8", 0.5), ("s32", 2**31),
     ("s8", np.nan), ("s32", np.inf)],
)  # fmt: skip
def test_the_host_refuses_what_an_integer_type_cannot_hold(engine, dtype, value):
    with pytest.raises(dnn.InvalidArguments, match=f"holds {value}, but {dtype} takes only"):
        dnn.Memory.from_numpy(engine, [0, value], Desc((2,), dtype))
