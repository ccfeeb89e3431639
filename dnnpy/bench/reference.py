"""What each output must hold, computed in float64 on logical arrays."""

import numpy as np

from . import algorithms, layer_reference, sdpa
from .bounds import ULP, Bounds
from .formats import FORMATS, Array, is_power_of_two, round_to
from .problem import CONVOLUTIONS, LAYERS, PRODUCTS, Dims, Dropout, Groups, PostOp, Problem, Quant

Data = dict[str, Array]


def mismatches(problem: Problem, data: Data, got: Data) -> list[str]:
    """One sentence for each output that is wrong."""
    found = []
    with np.errstate(all="ignore"):
        for name, bounds in expected(problem, data, got).items():
            values = got[name].astype(np.float64)
            wrong = bounds.rejects(values, problem.tensors[name].dtype)
            if wrong.any():
                index = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
                low, high = (
                    np.broadcast_to(end, wrong.shape)[index] for end in (bounds.low, bounds.high)
                )
                wanted = f"{low:.9g} to {high:.9g}" if low < high else f"{low:.9g}"
                found.append(
                    f"{wrong.sum()} of {wrong.size} values of {name} are wrong: "
                    f"{list(index)} is {values[index]:.9g}, expected {wanted}"
                )
    return found


def expected(problem: Problem, data: Data, got: Data) -> dict[str, Bounds]:
    """Bounds for every output. Of `got` only dynamic scales are read, which are checked too."""
    outputs = unconverted(problem, data, got)
    return {
        name: outputs[name].converted(problem.tensors[name].dtype, name in problem.stochastic)
        for name in problem.outputs
    }


def unconverted(problem: Problem, data: Data, got: Data) -> dict[str, Bounds]:
    outputs = {}
    value = _operation(problem, data)
    if problem.row_groups:
        data = _by_row(data, problem.row_groups)
    if "bias" in data:
        bias, rank = data["bias"], len(problem.tensors["dst"].dims)
        by_channel = problem.kind in (*CONVOLUTIONS, "gnorm")
        value += Bounds.exactly(bias.reshape(-1, *[1] * (rank - 2)) if by_channel else bias)
    if problem.dropout:
        keep = kept(problem.dropout, problem.tensors["dst"].dims)
        survivors = value / Bounds.exactly(1 - problem.dropout.probability)
        value = survivors.where(keep, Bounds.exactly(0.0))
        outputs["dropout_mask"] = Bounds.exactly(keep)
    for index, op in enumerate(problem.post_ops):
        value = _post_op(op, value, data, f"post_op_{index}")
    dst = problem.tensors[problem.result]
    if problem.dynamic:
        largest = FORMATS[dst.dtype].highest
        outputs["dst_scales"] = _dynamic_scales(problem.dynamic, value, largest)
        value /= Bounds.exactly(_spread(got["dst_scales"], problem.dynamic, dst.dims))
        value = value.map(lambda v: np.clip(v, -largest, largest)).unless(np.isnan(value.low))
    elif "dst" in problem.scales:
        value /= Bounds.exactly(_parameter(problem, data, "dst", "scales"))
    if "dst" in problem.zero_points:
        value += Bounds.exactly(_parameter(problem, data, "dst", "zero_points"))
    outputs[problem.result] = value
    if "diff_bias" in problem.tensors:
        outputs["diff_bias"] = Bounds.exactly(data["diff_dst"].astype(np.float64).sum(axis=0))
    return outputs


def _by_row(data: Data, groups: Groups) -> Data:
    """Gives each row its group's bias, and its group's value of each [G, 1, 1] operand."""
    names = [n for n in data if n == "bias" or (n.startswith("post_op") and data[n].ndim == 3)]
    matrices = {name: data[name] if name == "bias" else data[name][:, 0] for name in names}
    return data | {name: values.repeat(groups.sizes, 0) for name, values in matrices.items()}


def _spread(values: Array, quant: Quant, dims: Dims) -> Array:
    """Repeat each value over its group, so that the result broadcasts against its argument."""
    values = values.astype(np.float64)
    for axis, group in zip((-2, -1), quant.groups, strict=False):
        if group > 1 and values.shape[axis] > 1:
            values = values.take(np.arange(dims[axis]) // group, axis)
    return values


def _parameter(problem: Problem, data: Data, arg: str, kind: str) -> Array:
    return _spread(data[f"{arg}_{kind}"], getattr(problem, kind)[arg], problem.tensors[arg].dims)


def _dequantized(problem: Problem, data: Data, arg: str) -> Bounds:
    value = Bounds.exactly(data[arg])
    copied = problem.tensors[problem.result].dtype in ("f32", problem.tensors[arg].dtype)
    if not (copied and problem.plain and problem.kind in ("reorder", "concat")):
        value = value.in_f32()
    if arg in problem.zero_points:
        value -= Bounds.exactly(_parameter(problem, data, arg, "zero_points"))
    if arg in problem.scales:
        value *= Bounds.exactly(_parameter(problem, data, arg, "scales"))
    return value


def _operation(problem: Problem, data: Data) -> Bounds:
    if problem.kind in PRODUCTS:
        return _product(problem, data)
    if problem.kind in LAYERS:
        operation = layer_reference.OPERATIONS[problem.kind]
        return operation(problem, data["src"].astype(np.float64), data)
    if problem.kind == "sdpa":
        return sdpa.attention(problem, data)
    if problem.kind == "eltwise_backward":
        point = Bounds.exactly(data["src" if "src" in data else "dst"])
        slope = algorithms.slope(problem.alg, point, problem.alpha, problem.beta)
        return slope * Bounds.exactly(data["diff_dst"])
    sources = [_dequantized(problem, data, name) for name in problem.sources or ["src"]]
    if problem.kind == "concat":
        low = np.concatenate([source.low for source in sources], problem.axis)
        return Bounds(low, np.concatenate([source.high for source in sources], problem.axis))
    if problem.kind == "eltwise":
        return algorithms.eltwise(problem.alg, sources[0], problem.alpha, problem.beta)
    if problem.alg == "select":
        return sources[0].where(data["cond"] != 0, sources[1])
    if problem.kind == "binary":
        return algorithms.binary(problem.alg, *sources)
    return sources[0]


def _product(problem: Problem, data: Data) -> Bounds:
    """The fill makes every partial sum exact, unless the case names a scale such as 0.1."""
    factors, exact = [], True
    for arg in problem.factors()[:2]:
        values = data[arg].astype(np.float64)
        if arg in problem.zero_points:
            values -= _parameter(problem, data, arg, "zero_points")
        if arg in problem.scales:
            values *= _parameter(problem, data, arg, "scales")
            exact &= is_power_of_two(data[f"{arg}_scales"].astype(np.float64))
        factors.append(values)
    total = Bounds.exactly(_contract(problem, *factors))
    if exact:
        return total
    return total.widened(0, 4 * ULP * _contract(problem, *map(np.abs, factors)))


def _contract(problem: Problem, left: Array, right: Array) -> Array:
    kind = problem.kind
    if groups := problem.groups:
        parts = np.split(left, groups.ends[:-1], groups.axis)
        matrices = np.split(right, groups.ends[:-1]) if groups.axis else list(right)
        products = [part @ matrix for part, matrix in zip(parts, matrices, strict=True)]
        return np.stack(products) if groups.axis else np.concatenate(products)
    if kind in CONVOLUTIONS:
        return layer_reference.convolved(problem, left, right)
    if kind == "matmul":
        return np.asarray(left @ right)
    summed = {"fc": list(range(1, left.ndim)), "fc_backward_weights": [0]}.get(kind)
    return np.tensordot(left, right, (summed, summed) if summed else 1)


def _post_op(op: PostOp, value: Bounds, data: Data, name: str) -> Bounds:
    if op.kind == "eltwise":
        return algorithms.eltwise(op.alg, value, op.alpha, op.beta)
    if op.kind == "sum":
        old = data["dst"].view(FORMATS[op.dtype].storage) if op.dtype else data["dst"]
        return value + (Bounds.exactly(old) - Bounds.exactly(op.beta)) * Bounds.exactly(op.alpha)
    operand = Bounds.exactly(data[name])
    if op.kind == "prelu":
        return value.map(lambda x: np.where(x > 0, x, x * operand.low)).in_f32()
    if op.kind == "select":
        return value.where(data[f"{name}_cond"] != 0, operand)
    return algorithms.binary(op.alg, value, operand)


def _dynamic_scales(quant: Quant, value: Bounds, largest: float) -> Bounds:
    def per_group(values: Array) -> Array:
        values = np.broadcast_to(values, value.low.shape)
        for axis, group in zip((-2, -1), quant.groups, strict=False):
            values = np.maximum.reduceat(values, np.arange(0, values.shape[axis], group), axis)
        return values

    size = value.map(np.abs)
    unspecified = per_group(value.unspecified | ~np.isfinite(size.high))
    amax = Bounds(per_group(size.low), per_group(size.high), unspecified)
    if quant.mode == "dynamic_fp":
        return (amax / Bounds.exactly(largest)).map(lambda ratio: np.clip(ratio, 0.125, 448))
    unit = round_to(np.asarray(largest), "e8m0", np.floor)
    return amax.map(lambda a: np.maximum(round_to(a, "e8m0", np.floor) / unit, 2.0**-127))


def philox(seed: int, offset: int, count: int) -> Array:
    """The first draws of Philox4x32-10, four to a counter."""
    word = 0xFFFFFFFF
    first: Array = np.arange(0, count, 4, dtype=np.uint64)
    c0, c1 = (np.full_like(first, half & word) for half in (offset, offset >> 32))
    c2, c3 = first & word, first >> 32
    k0, k1 = seed & word, seed >> 32 & word
    for _ in range(10):
        a, b = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = b >> 32 ^ c1 ^ k0, b & word, a >> 32 ^ c3 ^ k1, a & word
        k0, k1 = k0 + 0x9E3779B9 & word, k1 + 0xBB67AE85 & word
    return np.stack([c0, c1, c2, c3], axis=-1).ravel()[:count]


def kept(dropout: Dropout, dims: Dims) -> Array:
    draws = philox(dropout.seed, dropout.offset, int(np.prod(dims)))
    return draws.reshape(dims) > dropout.probability * 4294967295
