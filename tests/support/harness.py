"""Runs a descriptor on random data between guard bytes, and judges it by float64 numpy."""

import math

import ml_dtypes
import numpy as np
from hypothesis import settings

import dnnpy as dnn
from dnnpy._core.memory_desc import layout_of
from dnnpy.post_ops import Binary, Eltwise, Glu, Prelu, Select, Sum

GUARD = 256
POISON = 0xFF  # NaN in every floating type that has one


def few_examples(percent):
    """For properties that compile a program for each example."""
    return settings(max_examples=max(1, settings().max_examples * percent // 100))


def rounded(values, dtype):
    """`values` as `dtype` would store them, in float64."""
    dtype = dnn.DType(dtype)
    values = np.asarray(values, np.float64)
    if dtype.is_integer:
        info = ml_dtypes.iinfo(dtype.numpy)
        return np.clip(np.rint(np.nan_to_num(values, nan=0)), info.min, info.max)
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype(dtype.numpy).astype(np.float64)


def random_values(rng, name, desc):
    stored = [1 if axis.repeats else axis.extent for axis in layout_of(desc).axes]
    return np.array(np.broadcast_to(_random_array(rng, name, stored, desc.dtype), desc.dims))


def _random_array(rng, name, dims, dtype):
    if name.endswith(("_scales", "_mins")) and not dtype.is_integer:
        sign = 1 if dtype == "e8m0" or name == "dst_scales" else rng.choice([1, 1, -1], dims)
        return rounded(sign * rng.uniform(0.05, 0.25, dims), dtype)
    if name.endswith("_cond"):
        return rng.integers(0, 2, dims).astype(np.float64)
    if dtype.is_integer:
        info = ml_dtypes.iinfo(dtype.numpy)
        high = 7 if name.endswith("_zero_points") and dtype == "s32" else 255
        return rng.integers(max(info.min, -high), min(info.max, high) + 1, dims).astype(np.float64)
    return rounded(
        np.abs(rng.normal(size=dims)) if dtype == "e8m0" else rng.normal(size=dims), dtype
    )


def random_arguments(rng, descs):
    return {name: random_values(rng, name, d) for name, d in descs.items() if name != "scratchpad"}


class Guarded:
    """A memory in a poisoned buffer. Bytes that its descriptor does not cover must stay so."""

    def __init__(self, engine, desc, values=None, misalign=0):
        self.start = GUARD + misalign * max(1, desc.dtype.bits // 8)
        size = self.start + desc.nbytes + desc.offset0 * 8 + GUARD
        self.bytes = dnn.Memory.from_numpy(engine, np.full(size, POISON, np.uint8))
        self.memory = self.bytes.view(desc, self.start)
        if values is not None:
            self.memory.write(dnn.Stream(engine), values)

    def raw(self):
        return self.bytes.numpy()

    def check_surroundings(self, values):
        """Guards and gaps are still poison, and padding is zero, as after a write from the host."""
        desc = self.memory.desc
        misalign = (self.start - GUARD) // max(1, desc.dtype.bits // 8)
        expected = Guarded(self.memory.engine, desc, values, misalign)
        np.testing.assert_array_equal(
            self.raw(), expected.raw(), "bytes outside the tensor changed"
        )


def raw_bytes(memory, dtype="u8"):
    """All that a memory spans, as it is stored."""
    count = memory.desc.nbytes * 8 // dnn.DType(dtype).bits
    return memory.view(dnn.MemoryDesc((count,), dtype)).numpy()


def execute(pd, stream, values, descs=None, misalign=0):
    """Runs `pd` and returns its outputs in float64. They start poisoned, unless a sum reads dst."""
    descs = {**pd.args, **(descs or {})}
    reads_dst = any(isinstance(post_op, Sum) for post_op in pd.attr.post_ops)
    guarded = {}
    for name, desc in descs.items():
        is_poisoned = name == "scratchpad" or (name in pd.outputs and not reads_dst)
        guarded[name] = Guarded(pd.engine, desc, None if is_poisoned else values[name], misalign)
    pd.create().execute(stream, **{name: each.memory for name, each in guarded.items()})
    results = {name: guarded[name].memory.numpy() for name in pd.outputs}
    for name, result in results.items():
        guarded[name].check_surroundings(result)
    return {name: result.astype(np.float64) for name, result in results.items()}


def parameter(values, attr, argument, kind, dims):
    """A scale, zero point or min, repeated to the argument's dims."""
    quant = getattr(attr, kind).get(argument)
    if quant is None:
        return float(kind in ("scales", "super_scales", "super_mins"))
    value = values[f"{argument}_{kind}"]
    for axis, group in zip((-2, -1), quant.groups, strict=False):
        if group > 1:
            value = np.take(value, np.arange(dims[axis]) // group, axis)
    return value


def dequantized_terms(values, attr, argument):
    """The scaled values, and the mins to add to them."""
    stored = values[argument]
    if argument in attr.codebooks:
        stored = np.array(attr.codebooks[argument])[stored.astype(int)]
    scale, zero, super_scale, minimum, super_min = (
        parameter(values, attr, argument, kind, stored.shape)
        for kind in ("scales", "zero_points", "super_scales", "mins", "super_mins")
    )
    return (stored - zero) * scale * super_scale, minimum * super_min


def dequantized(values, attr, argument):
    scaled, mins = dequantized_terms(values, attr, argument)
    return scaled + mins if argument in attr.mins else scaled


def _sigmoid(x):
    return 0.5 * (1 + np.tanh(x / 2))


_erf = np.vectorize(math.erf, otypes=[np.float64])
ELTWISE = {
    "abs": lambda x, a, b: np.abs(x),
    "clip": lambda x, a, b: np.clip(x, a, b),
    "clip_v2": lambda x, a, b: np.clip(x, a, b),
    "elu": lambda x, a, b: np.where(x > 0, x, a * np.expm1(x)),
    "erf": lambda x, a, b: _erf(x),
    "exp": lambda x, a, b: np.exp(x),
    "gelu_erf": lambda x, a, b: x / 2 * (1 + _erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x, a, b: (
        x / 2 * (1 + np.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3)))
    ),
    "hardsigmoid": lambda x, a, b: np.clip(a * x + b, 0, 1),
    "hardswish": lambda x, a, b: x * np.clip(a * x + b, 0, 1),
    "linear": lambda x, a, b: a * x + b,
    "log": lambda x, a, b: np.log(x),
    "logistic": lambda x, a, b: _sigmoid(x),
    "mish": lambda x, a, b: x * np.tanh(np.logaddexp(0, x)),
    "pow": lambda x, a, b: a * x**b,
    "relu": lambda x, a, b: np.where(x > 0, x, a * x),
    "round": lambda x, a, b: np.rint(x),
    "soft_relu": lambda x, a, b: np.logaddexp(0, a * x) / a,
    "sqrt": lambda x, a, b: np.sqrt(x),
    "square": lambda x, a, b: x * x,
    "swish": lambda x, a, b: x * _sigmoid(a * x),
    "tanh": lambda x, a, b: np.tanh(x),
}
BINARY = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide,
    "min": np.minimum, "max": np.maximum, "eq": np.equal, "ne": np.not_equal,
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
}  # fmt: skip


def epilogue(x, values, attr):
    """Post-ops, dst scale and dst zero point."""
    with np.errstate(all="ignore"):
        for index, post_op in enumerate(attr.post_ops):
            if isinstance(post_op, Glu):  # `gated` has applied it.
                continue
            operand = values.get(f"post_op_{index}")
            if isinstance(post_op, Eltwise):
                x = ELTWISE[post_op.alg](x, post_op.alpha, post_op.beta)
            elif isinstance(post_op, Binary):
                x = BINARY[post_op.alg](x, operand).astype(np.float64)
            elif isinstance(post_op, Select):
                x = np.where(values[f"post_op_{index}_cond"] != 0, x, operand)
            elif isinstance(post_op, Prelu):
                x = np.where(x > 0, x, x * operand)
            else:
                x = x + post_op.scale * (values["dst"] - post_op.zero_point)
        scale, zero = (
            parameter(values, attr, "dst", k, x.shape) for k in ("scales", "zero_points")
        )
        return x / scale + zero


def gated(exact, error, glu, samples):
    """The middle and the reach of what a Glu makes of values within `error` of `exact`."""
    near = exact + np.multiply.outer(
        np.linspace(-1, 1, samples), np.broadcast_to(error, exact.shape)
    )
    gates = ELTWISE[glu.alg](near[..., ::2].clip(max=glu.limit), glu.alpha, glu.beta)
    # An activation has the same slack here as it has when it is a post-op.
    slack = np.abs(gates) * 4e-6 + 2e-6
    gates = (gates - slack).min(axis=0), (gates + slack).max(axis=0)
    ups = near[[0, -1], ..., 1::2].clip(-glu.limit, glu.limit) + glu.shift
    ends = np.stack([gate * up for gate in gates for up in ups])
    return (ends.max(axis=0) + ends.min(axis=0)) / 2, np.ptp(ends, axis=0) / 2


def assert_within(result, exact, error, values, attr, dtype):
    """Each element must be a rounding of the epilogue of something within `error` of `exact`."""
    product = exact, error
    # A post-op such as swish may have its extreme inside the interval, between coarse samples.
    for samples in (9, 129) if attr.post_ops else (3,):
        if attr.post_ops and isinstance(attr.post_ops[0], Glu):
            exact, error = gated(*product, attr.post_ops[0], samples)
        sides = np.linspace(-1, 1, samples)
        ends = np.stack([epilogue(exact + side * error, values, attr) for side in sides])
        slack = np.abs(np.nan_to_num(ends, posinf=0, neginf=0)).max(axis=0) * 4e-6
        slack += 2e-6 * bool(attr.post_ops)
        low = rounded(ends.min(axis=0) - slack, dtype)
        high = rounded(ends.max(axis=0) + slack, dtype)
        may_be_nan = np.isnan(low) | np.isnan(high)
        is_right = ((low <= result) & (result <= high)) | (may_be_nan & np.isnan(result))
        is_right |= (np.isnan(low) & (result <= high)) | (np.isnan(high) & (low <= result))
        if is_right.all():
            return
    at = tuple(int(index) for index in np.argwhere(~is_right)[0])
    raise AssertionError(
        f"{np.count_nonzero(~is_right)} of {is_right.size} elements are wrong; at {at} "
        f"the result is {result[at]}, not in [{low[at]}, {high[at]}]"
    )


def gemm_error(src, weights, src_dtype, attr):
    """What f32 sums may lose, and weights that are dequantized to src's 16-bit type first."""
    error = (np.abs(src) @ np.abs(weights)) * 2.0**-23 * (4 + math.sqrt(src.shape[-1]))
    operand_bits = {"f16": 11, "bf16": 8}.get(src_dtype) if "weights" in attr.scales else None
    operand_bits = {"tf32": 10, "f16": 10, "bf16": 7, "any": 7}.get(attr.fpmath, operand_bits)
    if operand_bits:
        error += np.sqrt(src**2 @ weights**2) * 3 * 2.0**-operand_bits
    return error


def check_matmul(pd, stream, rng, descs=None, misalign=0):
    """`descs` gives the real descriptors of the arguments that have RUNTIME values."""
    values = random_arguments(rng, {**pd.args, **(descs or {})})
    if quant := pd.attr.precomputed_reductions.get("src"):
        starts = np.arange(0, values["src"].shape[-1], quant.groups[1])
        values["src_reductions"] = np.add.reduceat(values["src"], starts, axis=-1)
    result = execute(pd, stream, values, descs, misalign)["dst"]
    src, weights = dequantized(values, pd.attr, "src"), dequantized(values, pd.attr, "weights")
    bias = values.get("bias", 0)
    sizes = sum(map(np.abs, dequantized_terms(values, pd.attr, "weights")))
    error = gemm_error(src, sizes, pd.args["src"].dtype, pd.attr) + np.abs(bias) * 2.0**-23
    assert_within(result, src @ weights + bias, error, values, pd.attr, pd.args["dst"].dtype)


def check_every_matmul_kernel(stream, rng, **problem):
    """Returns the names of the kernels that it checked."""
    impls = dnn.MatmulDesc(stream.engine, **problem).impls
    for impl in impls:
        try:
            check_matmul(dnn.MatmulDesc(stream.engine, **problem, impl=impl), stream, rng)
        except AssertionError as error:
            error.add_note(f"kernel: {impl}")
            raise
    return impls
