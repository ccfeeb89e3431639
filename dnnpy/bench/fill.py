"""Random inputs. Those of a product are chosen so that every sum is exact, in any order."""

import math

import attrs
import numpy as np

from . import algorithms
from .bounds import Bounds
from .formats import FORMATS, Array, stored
from .problem import LAYERS, PRODUCTS, Problem, Tensor

Pools = dict[str, Array]  # per argument, the values that it is drawn from

# Integers up to these survive whatever narrower type a kernel may multiply in.
_REACH = {"s32": 128, "s8": 128, "u8": 255, "f8_e5m2": 8, "f4_e2m1": 4}
# How many times the values of a type can be halved and stay normal numbers in f16.
_HALVINGS = {"f64": 12, "f32": 12, "bf16": 12, "f16": 12, "e8m0": 12, "f8_e5m2": 12, "f8_e4m3": 5}
_KEEP_MAGNITUDE = ("", "relu", "linear", "abs", "add", "sub", "mul", "div")


def fill(problem: Problem, rng: np.random.Generator) -> dict[str, Array]:
    """A logical array, in its own type, for every tensor that the primitive reads."""
    sources, density = pools(problem, rng)
    data = {name: _draw(pool, problem.tensors[name], rng) for name, pool in sources.items()}
    if density < 1:
        left = problem.factors()[0]
        keep = _draw(np.arange(1 << 16) < density * (1 << 16), problem.tensors[left], rng)
        if not problem.tensors[left].strides:
            keep.flat[:1] = keep.flat[-1:] = True  # the ends are where kernels go wrong
        data[left] = np.where(
            keep, data[left], stored(_center(problem, left), _type(problem, left))
        )
    if problem.in_place and problem.result in data:  # a sum reads what the source holds
        data[problem.result] = data[problem.in_place]
    if problem.groups:
        data["offsets"] = np.array(problem.groups.ends, np.int32)
    if "src" in problem.reductions:
        starts = np.arange(0, data["src"].shape[-1], problem.reductions["src"].groups[1])
        data["src_reductions"] = np.add.reduceat(data["src"].astype(np.int32), starts, -1, np.int32)
    return data


def inexact(problem: Problem, rng: np.random.Generator) -> dict[str, Array]:
    """As `fill`, but floating factors use all their bits, so that the order of a sum shows."""
    data = fill(problem, rng)
    for name in problem.factors()[:2] if problem.kind in PRODUCTS else ():
        if not FORMATS[dtype := _type(problem, name)].integer:
            noise = _draw(rng.uniform(0.5, 1, 4096), problem.tensors[name], rng)
            data[name] = stored(data[name].astype(np.float64) * noise, dtype)
    return data


def pools(problem: Problem, rng: np.random.Generator) -> tuple[Pools, float]:
    """The values for each input, and the share of a product's left factor that is not zero."""
    found = _side_pools(problem)
    if problem.kind in PRODUCTS:
        return found, _add_factors(problem, found)
    if problem.kind == "sdpa":  # small values, so that many keys have weight
        for name in problem.tensors:
            if name != "dst":
                found[name] = stored(rng.uniform(-2, 2, 1000), _type(problem, name))
        return found, 1.0
    if problem.kind in LAYERS:
        return found | _layer_pools(problem, rng), 1.0
    largest = FORMATS[_type(problem, problem.result)].highest
    reach = 40.0
    if problem.kind in ("reorder", "concat"):
        reach = min(1.2 * largest, 3e9)  # far enough to saturate
    elif FORMATS[_type(problem, problem.result)].integer:
        reach = min(largest, 1000)
    for name, tensor in problem.tensors.items():
        if name not in found and name not in problem.outputs:
            found[name] = _assorted(tensor.dtype, reach, problem, rng)
    if problem.alg == "div":
        found["src_1"] = found["src_1"][found["src_1"].astype(np.float64) != 0]
    if problem.kind == "eltwise_backward" and "dst" in found:  # it must be a forward result
        with np.errstate(all="ignore"):
            x = Bounds.exactly(found["dst"])
            y = algorithms.eltwise(problem.alg, x, problem.alpha, problem.beta).high
        found["dst"] = stored(y[np.abs(y) < 1e4], _type(problem, "dst"))
    return found, 1.0


def _type(problem: Problem, name: str) -> str:
    return problem.tensors[name].dtype


def _draw(pool: Array, tensor: Tensor, rng: np.random.Generator) -> Array:
    strides = tensor.strides or (1,) * len(tensor.dims)
    distinct = [dim if stride else 1 for dim, stride in zip(tensor.dims, strides, strict=True)]
    index = rng.integers(len(pool), size=distinct, dtype=np.uint32)
    return pool[np.broadcast_to(index, tensor.dims)]


def _integers(dtype: str, center: float, reach: int) -> Array:
    form = FORMATS[dtype]
    center = min(max(center, form.lowest), form.highest)
    low, high = max(center - reach, form.lowest), min(center + reach, form.highest)
    return stored(np.linspace(low, high, min(int(high - low), 1 << 14) + 1).round(), dtype)


def _center(problem: Problem, arg: str) -> float:
    """The stored value that stands for zero, or about which the zero points lie."""
    zero_points = problem.zero_points.get(arg)
    if zero_points is None:
        return 0
    if zero_points.value is not None:
        return round(zero_points.value)
    form = FORMATS[_type(problem, arg)]
    middle = (form.highest + 1) // 2 if form.lowest == 0 else 0
    return min(middle, FORMATS[zero_points.dtype].highest - 2)


def _side_pools(problem: Problem) -> Pools:
    found = {}
    for arg, quant in problem.scales.items():
        if quant.mode == "static":
            scales = [0.5, 1, 2] if quant.value is None else [quant.value]
            found[f"{arg}_scales"] = stored(scales, quant.dtype)
    for arg, quant in problem.zero_points.items():
        found[f"{arg}_zero_points"] = (
            _integers(quant.dtype, _center(problem, arg), 2)
            if quant.value is None
            else stored([quant.value], quant.dtype)
        )
    reach = int(min(8, FORMATS[_type(problem, problem.result)].highest / 2))
    if "bias" in problem.tensors:
        found["bias"] = _integers(_type(problem, "bias"), 0, reach)
    for index, op in enumerate(problem.post_ops):
        name = f"post_op_{index}"
        if op.kind == "sum":
            old = _integers(op.dtype or _type(problem, "dst"), op.beta, reach)
            found.setdefault("dst", old.view(FORMATS[_type(problem, "dst")].storage))
        elif op.alg in ("mul", "div") or op.kind == "prelu":
            factors = stored([-3, -2, -1, -0.5, 0.5, 1, 2, 3], _type(problem, name))
            found[name] = factors[factors.astype(np.float64) != 0]
        elif op.operand:
            found[name] = _integers(_type(problem, name), 0, reach)
    for name in problem.tensors:
        if name.endswith("cond"):
            found[name] = stored([0, 0, 1, -2], "s8")
    if problem.kind == "eltwise_backward":
        found["diff_dst"] = stored([-3, -1, -0.5, 0.5, 1, 2], _type(problem, "diff_dst"))
    return found


def _layer_pools(problem: Problem, rng: np.random.Generator) -> Pools:
    """Integers where sums and products can then be exact."""
    form, tensors = FORMATS[_type(problem, "src")], problem.tensors
    values: Array = rng.integers(-16, 17, 1000)
    if problem.kind in ("lnorm", "gnorm", "softmax"):
        values = rng.uniform(-6, 10, 1000)
    elif problem.alg == "mul":  # A few factors of 2 among signs.
        terms = tensors["src"].size // max(tensors["dst"].size, 1)
        values = np.array([1, -1] * min(terms // 8 + 1, 1 << 16) + [2] * (terms < 1 << 20))
    elif problem.kind == "reduction" and problem.alg in ("max", "min"):  # Extremes must be rare.
        values = np.clip(rng.normal(0, 20, 1 << 16), -100, 100) + 100 * (form.lowest == 0)
        values = values.astype(np.float32)
    given = {
        "src": np.clip(np.abs(values) if form.lowest == 0 else values, form.lowest, form.highest),
        "weights": [-1, 0.5, 1, 2, 3],
        "mean": [0] if problem.alg == "rms" else [-1, 0.25, 2],
        "variance": [0.25, 1, 3, 20],
    }
    return {name: stored(given[name], _type(problem, name)) for name in given if name in tensors}


def _assorted(dtype: str, reach: float, problem: Problem, rng: np.random.Generator) -> Array:
    """Small integers, ties, the kinks of an activation, and values of every size up to `reach`."""
    if "e8m0" in (dtype, _type(problem, problem.result)):
        return stored([1, 2, 4], dtype)
    form = FORMATS[dtype]
    reach = min(reach, form.highest)
    values = np.concatenate(
        [
            rng.integers(-8, 9, 200),
            rng.integers(-16, 17, 100) / 2,
            rng.uniform(-8, 8, 200),
            rng.uniform(-reach, reach, 200),
            rng.choice([-1, 1], 300)
            * 2 ** rng.uniform(-20 * (not form.integer), math.log2(reach), 300),
            [problem.alpha, problem.beta] * 10,
        ]
    )
    return stored(np.abs(values) if form.lowest == 0 else values, dtype)


@attrs.define
class _Factor:
    """One side of a product: integers within `reach` of `center`."""

    name: str
    dtype: str
    center: float
    reach: int

    def pool(self) -> Array:
        return _integers(self.dtype, self.center, self.reach)

    def moments(self, jitter: float) -> tuple[float, float]:
        values = self.pool().astype(np.float64) - self.center
        return abs(values.mean()) + jitter, math.sqrt(np.mean(values**2)) + jitter


def _add_factors(problem: Problem, found: Pools) -> float:
    """Add the pools of both factors, and return the density of the left one.

    Sums must stay exact, and results must not all saturate. Halving floating values does the
    second at no cost; after that the ranges narrow, and as a last resort terms are dropped.
    """
    *names, terms = problem.factors()
    types = {_type(problem, name) for name in names}
    exact_below, wide = 2.0**23, (16, 16)
    if problem.accumulation not in ("strict", "f32", "s32"):
        exact_below = 2.0**8
    elif types == {"f64"} and _type(problem, problem.result) == "f64" and problem.plain:
        exact_below, wide = 2.0**50, (1 << 16, 1 << 12)  # too wide for a sum in f32
    elif types == {"f32"} and problem.fpmath == "strict":
        wide = (1 << 12, 16)  # too wide for a product in tf32
    factors = [
        _Factor(name, dtype, _center(problem, name), _REACH.get(dtype, reach))
        for name, reach in zip(names, wide, strict=True)
        for dtype in [_type(problem, name)]
    ]
    drawn = [f"{n}_scales" for n in names if len(found.get(f"{n}_scales", ())) > 1]
    halvable = {
        name: _HALVINGS.get(_type(problem, name), 0)
        for name in drawn or names
        if name not in problem.zero_points and problem.accumulation in ("strict", "f32")
    }
    gain = math.prod(abs(problem.scales[n].value or 1) for n in names if n in problem.scales)
    target = _typical_result(problem) / gain

    def sizes(density: float) -> tuple[float, float]:
        """A typical sum, and one that no partial sum will exceed, in units of its last bit."""
        jitters = [len(found.get(f"{n}_zero_points", ())) // 3 for n in names]
        (mean_a, rms_a), (mean_b, rms_b) = map(_Factor.moments, factors, jitters)
        drift, noise = terms * density * mean_a * mean_b, math.sqrt(terms * density) * rms_a * rms_b
        return drift + noise, (drift + 8 * noise) * 4 ** len(drawn)

    density = 1.0
    while True:
        typical, extreme = sizes(density)
        if extreme <= exact_below and typical <= target * 2.0 ** sum(halvable.values()):
            break
        widest = max(factors, key=lambda factor: factor.reach)
        if widest.reach > 1:
            widest.reach //= 2
        elif terms * density > 8:
            density /= 2
        else:
            break
    found.update({factor.name: factor.pool() for factor in factors})
    excess = math.ceil(math.log2(max(sizes(density)[0] / target, 1)))
    for name, room in halvable.items():
        halvings = min(room, excess)
        found[name] = stored(found[name].astype(np.float64) / 2**halvings, _type(problem, name))
        excess -= halvings
    return density


def _typical_result(problem: Problem) -> float:
    """A size of sum at which neither dst's type nor a post-op flattens most results."""
    size = FORMATS[_type(problem, problem.result)].highest / 3
    if problem.dynamic:
        size = 64
    elif "dst" in problem.scales:
        size *= abs(problem.scales["dst"].value or 1)
    if any(op.alg not in _KEEP_MAGNITUDE for op in problem.post_ops):
        return min(size, 4)
    return size if problem.plain else min(size, 1000)  # lest a bias vanish beside the sum
