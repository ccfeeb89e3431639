"""The weight layouts that all NVIDIA kernels read, so that one copy serves every M."""

import math

import numpy as np

from ...._codegen.kernel import require
from ...._codegen.problem import GemmProblem
from ...._codegen.source import Source
from ...._codegen.view import View
from ...._core.device_facts import DeviceFacts
from ...._core.dtypes import DType
from ...._core.extents import RUNTIME, ceil_div, round_up
from ...._core.memory_desc import MemoryDesc, layout_of
from ...._core.tags import AXIS_LETTERS
from .. import limits

HALF_TYPES = (DType.f16, DType.bf16)
PACKED_TYPES = (DType.u4, DType.s4, DType.f4_e2m1, DType.u8, DType.s8, DType.f8_e4m3, DType.f8_e5m2)
PARAMETERS = {
    "weights_scales": 1,
    "weights_zero_points": 0,
    "weights_super_scales": 1,
    "weights_mins": 0,
    "weights_super_mins": 1,
}
"""Each with its value where it is absent."""
UNIT = 32
"""The side of the square of weights that one warp loads at once; see packed.h."""
SHORTEST_GROUP = UNIT // 2

_EXACT_PRODUCTS = ((DType.f4_e2m1, DType.f8_e4m3), (DType.u4, DType.u4))
"""The weights and scales of NVFP4, and of Q2_K."""
_WEIGHT_BLOCKS = {4: "{N}{K}8{n}32{k}4{n}", 8: "{N}{K}2{n}@2.8{n}@4.32{k}2{n}@1"}


def require_tensor_cores(problem: GemmProblem, facts: DeviceFacts) -> None:
    limits.require_tensor_cores(facts)
    require(not problem.uses_f64, "a tensor is f64")


def wants_packing(problem: GemmProblem) -> bool:
    is_half = problem.src.dtype in HALF_TYPES and problem.weights.dtype in PACKED_TYPES
    return is_half or has_byte_tokens(problem)


def has_byte_tokens(problem: GemmProblem) -> bool:
    """Whether it is W4A8 as packed_bytes.h computes it: a weight less its zero point fits s8."""
    zero_points = problem.views.get("weights_zero_points")
    return (
        problem.sums_integers
        and (problem.src.dtype.bits, problem.weights.dtype.bits) == (8, 4)
        and problem.views.keys().isdisjoint(("src_zero_points", "src_reductions"))
        and (zero_points is None or zero_points.dtype.bits == 4)
        and problem.k_group("weights_scales") > 0
        and problem.k_common_group % UNIT == 0
    )


def preferred_layouts(problem: GemmProblem) -> dict[str, MemoryDesc]:
    weights = problem.weights
    if RUNTIME in weights.desc.dims:
        return {}
    if not wants_packing(problem):
        return {"weights": k_innermost(weights.desc.dims, weights.dtype, k_axis=-2)}
    layouts = {"weights": _tagged(weights, _WEIGHT_BLOCKS[weights.dtype.bits])}
    for name in PARAMETERS:
        view = problem.views.get(name)
        if view and view.varies(-2) and view.varies(-1) and view.groups[-1] == 1:
            layouts[name] = _tagged(view, "{N}{k}32{n}")
    return layouts


def k_innermost(dims: tuple[int, ...], dtype: DType, k_axis: int) -> MemoryDesc:
    """A layout whose runs along K each start on a 16-byte boundary."""
    other_axis = -3 - k_axis
    strides = list(
        MemoryDesc(
            (*dims[:-2], dims[other_axis], round_up(dims[k_axis], 128 // dtype.bits)), dtype
        ).strides
    )
    if k_axis == -2:
        strides[-2:] = strides[-1], strides[-2]
    return MemoryDesc(dims, dtype, strides=strides)


def is_packed(problem: GemmProblem) -> bool:
    weights = problem.weights
    if not wants_packing(problem) or layout_of(weights.desc).is_runtime or not weights.aligned:
        return False
    wanted = _tagged(weights, _WEIGHT_BLOCKS[weights.dtype.bits])
    return all(
        mine.digits == theirs.digits
        for mine, theirs in zip(weights.axes[-2:], layout_of(wanted).axes[-2:], strict=True)
    ) and all(digit.stride % UNIT**2 == 0 for axis in weights.axes[:-2] for digit in axis.digits)


def require_fusable_parameters(problem: GemmProblem) -> None:
    """What a kernel that dequantizes in its loop can apply."""
    require("src_zero_points" not in problem.views, "src has zero points")
    group = problem.k_group("src_scales")
    require(not group or has_byte_tokens(problem), f"src scales change every {group} along K")
    group = problem.k_common_group
    require(group % SHORTEST_GROUP == 0, f"groups of {group} along K are not a multiple of 16")


def require_decodable(problem: GemmProblem) -> None:
    """Only packed weights have a decoder for block formats."""
    if features := " and ".join(sorted(problem.block_features)):
        require(wants_packing(problem), f"{features} need a 16-bit src, and weights of fewer bits")
        require(is_packed(problem), f"weights are {problem.weights.desc.tag}: ask for 'any'")
        require_fusable_parameters(problem)
    if problem.src.dtype == DType.f16:
        for entry in filter(None, problem.weights.codebook):
            require(2**-14 <= abs(entry) < 2**15, f"the codebook's {entry:g} does not suit f16")


def folds_zero(problem: GemmProblem) -> bool:
    zero_points = problem.views.get("weights_zero_points")
    dtype = problem.weights.dtype
    is_integer = dtype.is_integer and not problem.weights.codebook
    return zero_points is not None and zero_points.dtype == dtype and is_integer


def scales_exactly(problem: GemmProblem) -> bool:
    """Whether a weight times its scale, and a min, have so few bits that src's type holds them."""
    scales, mins = (problem.views.get(f"weights_{kind}") for kind in ("scales", "mins"))
    return (
        scales is not None
        and (problem.weights.dtype, scales.dtype) in _EXACT_PRODUCTS
        and (mins is None or (mins.dtype.is_integer and mins.dtype.bits <= 8))
        and "weights_zero_points" not in problem.views
        and not problem.weights.codebook
    )


def supers_last(problem: GemmProblem, rows: int) -> bool:
    """Whether super scales and super mins stay the same over so many rows."""
    return all(problem.k_group(f"weights_super_{kind}") % rows == 0 for kind in ("scales", "mins"))


def scale_groups(problem: GemmProblem, units: int) -> int:
    """Into how many runs with the same parameters `units` neighbouring units fall."""
    return units * UNIT // math.gcd(problem.k_common_group, units * UNIT)


def define_decoder(source: Source[GemmProblem], problem: GemmProblem, units: int) -> None:
    """The constants of packed.h, for steps of so many units."""
    half = problem.src.dtype
    if half in HALF_TYPES:
        source.define(HALF=f'"{half}"', IS_BF16=half == DType.bf16)
    source.define(BYTE_TOKENS=has_byte_tokens(problem))
    source.define(SCALE_GROUPS=scale_groups(problem, units))
    if codebook := problem.weights.codebook:
        entries = np.array(codebook).astype(half.numpy).view(np.uint8)
        for name, plane in (("LOW_BYTES", entries[0::2]), ("HIGH_BYTES", entries[1::2])):
            source.define(**{name: f"(uint4){tuple(plane.copy().view(np.uint32).tolist())}"})


def declare_quads(source: Source[GemmProblem], problem: GemmProblem) -> None:
    for name, neutral in PARAMETERS.items():
        source.code(_quad_macros(name, problem.views.get(name), neutral))


def _quad_macros(name: str, view: View | None, neutral: int) -> str:
    """`_quad` loads the bits of a lane's four columns, and `_of_quad` decodes one of them.

    They are apart so that nothing waits for the load until the value is needed.
    """
    if view is None:
        load, value, bits = "(uint4)0", str(neutral), 0
    else:
        bits, padded = view.dtype.bits, view.axes[-1].padded
        if view.is_aligned(-1, 4) and padded % 4 == 0:
            word = {4: "ushort", 8: "uint", 16: "uint2", 32: "uint4"}[bits]
            at = f"(global const {word}*){name}_ptr + {name}_offset(b, k, min(n, {padded - 4})) / 4"
            load = f"(uint4)(*({at}){', 0' * (4 - max(1, bits // 8))})"
        else:
            cast = "as_uint" if view.dtype == DType.f32 else "(uint)"
            gets = (f"{name}_get({name}_offset(b, k, min(n + {r}, N - 1)))" for r in range(4))
            load, bits = f"(uint4)({', '.join(f'{cast}({get})' for get in gets)})", 32
        words = [f"(q).s{r * bits // 32} >> {r * bits % 32}" for r in range(4)]
        word = (
            f"((r) == 0 ? {words[0]} : (r) == 1 ? {words[1]} : (r) == 2 ? {words[2]} : {words[3]})"
        )
        raw = f"as_float({word})" if view.dtype == DType.f32 else f"({name}_t){word}"
        value = f"decode_{view.dtype}({raw}{' & 15' * (bits == 4)})"
    return (
        f"#define {name}_quad(b, k, n) {load}\n#define {name}_of_quad(q, r) {value}\n"
        f"#define {name}_quad_words {ceil_div(bits, 8)}\n"
        f"#define {name}_in_nibbles {bits == 4 and view is not None and view.dtype == DType.u4:d}"
    )


def _tagged(view: View, pattern: str) -> MemoryDesc:
    *batch, k, n = list(AXIS_LETTERS[: len(view.extents)])
    tag = "".join(batch) + pattern.format(k=k, n=n, K=k.upper(), N=n.upper())
    return MemoryDesc(view.desc.dims, view.dtype, tag)
