"""Generates the one epilogue that every kernel ends with."""

import itertools
import math
from collections.abc import Mapping

import ml_dtypes

from .._core.dtypes import DType, largest
from .._core.extents import RUNTIME
from ..attrs.post_ops import DST_TWIN, Binary, Eltwise, Glu, PostOp, Prelu, Select, glu_of
from .accessors import storage_type
from .problem import Problem

_FETCHED_BITS = 64
"""Of operands for each element. More would take the registers of a tile's sums."""


def real_literal(value: float) -> str:
    if math.isinf(value):
        return "(real)INFINITY" if value > 0 else "(real)-INFINITY"
    return f"REAL({float(value).hex()})"


def eltwise_call(post_op: Eltwise | Glu, operand: str) -> str:
    """`operand` must be a variable, and `T` its type."""
    alg = post_op.alg.removesuffix(DST_TWIN).removesuffix("_v2")
    return f"eltwise_{alg}({operand}, {real_literal(post_op.alpha)}, {real_literal(post_op.beta)})"


def epilogue_source(problem: Problem) -> str:
    """`epilogue` and `epilogue8`: from a sum to the value that is converted to dst's type."""
    headers = ["eltwise"] * bool(problem.post_ops) + ["random"] * _draws(problem)
    text = "".join(f'#include "_codegen/include/{header}.h"\n' for header in headers)
    text += _function("epilogue", "real", _steps(problem, "", {}))
    text += _function("epilogue8", "real8", _vector_steps(problem, {}))
    text += '#include "_codegen/include/results.h"\n'
    if glu := glu_of(problem.post_ops):
        text += (
            f"#define GLU(gate, up) {_glu_expression(glu)}\n"
            f"#define ALIGNED_RUNS_OF_4 {problem.dst.is_aligned(-1, 4):d}\n"
            f"typedef {storage_type(problem.dst.dtype)}4 dst_t4;\n"
            '#include "_codegen/include/glu.h"\n'
        )
    return text


def _glu_expression(glu: Glu) -> str:
    """Of the variables `gate` and `up`, which it may change."""
    limit = real_literal(glu.limit)
    clips = f"gate = gate > (T){limit} ? (T){limit} : gate, up = CLIP(up, -{limit}, {limit}), "
    up = f"(up + {real_literal(glu.shift)})" if glu.shift else "up"
    return f"({clips * math.isfinite(glu.limit)}{eltwise_call(glu, 'gate')} * {up})"


def fetching_epilogue_source(problem: Problem) -> str:
    """`epilogue8` in parts, for a kernel that has other work while its operands load.

    `fetch_constants(ARGS)` loads those that are one number, `fetch_sides(ARGS, b, m, n)` the first
    few others, and `epilogue8_with` takes both results.
    """
    views = problem.views
    names = [name for name in views if name.startswith(("bias", "post_op_", "dst_"))]
    if glu_of(problem.post_ops):  # glu.h loads its own.
        names = []
    numbers = {name: f"{name}_load(0, 0, 0)" for name in names if views[name].is_constant}
    sides = [name for name in names if name not in numbers]
    totals = itertools.accumulate(views[name].dtype.bits for name in sides)
    sides = [name for name, bits in zip(sides, totals, strict=True) if bits <= _FETCHED_BITS]
    # As words, since each narrower element would take a whole register.
    types = {name: f"uint{max(8, views[name].dtype.bits) // 4}" for name in sides}
    fetched = {name: f"(T)constants.{name}" for name in numbers} | {
        name: f"{name}_decode8(as_{storage_type(views[name].dtype)}8(sides.{name}))"
        for name in sides
    }
    reciprocal = None
    if problem.dst.dtype.bits == 8 and "dst_scales" in views:
        # As in oneDNN. Dividing would take longer than all the rest.
        reciprocal = f"(T)1 / {fetched.get('dst_scales', 'dst_scales_load8(b, m, n)')}"
        if "dst_scales" in numbers:
            numbers["dst_scales"] = f"1 / {numbers['dst_scales']}"
            reciprocal = fetched["dst_scales"]
    steps = _vector_steps(problem, fetched, reciprocal)
    words = {f"{types[name]} {name}": f"as_{types[name]}({name}_get8(b, m, n))" for name in sides}
    return (
        _fetcher("Constants", "", {f"real {name}": load for name, load in numbers.items()})
        + _fetcher("Sides", ", idx b, idx m, idx n", words)
        + _function("epilogue8_with", "real8", steps, "Constants constants, Sides sides, ")
    )


def _fetcher(struct: str, parameters: str, fields: Mapping[str, str]) -> str:
    """A struct, and the function that fills each of its fields."""
    return (
        f"typedef struct {{ {'; '.join(fields) or 'char none'}; }} {struct};\n"
        f"INLINE {struct} fetch_{struct.lower()}(PARAMS{parameters}) "
        f"{{ return ({struct}){{{', '.join(fields.values())}}}; }}\n"
    )


def _function(name: str, real: str, steps: list[str], parameters: str = "") -> str:
    body = "".join(f"    {step}\n" for step in steps)
    return (
        f"INLINE {real} {name}(PARAMS, {real} x, {parameters}idx b, idx m, idx n) {{\n"
        f"    typedef {real} T;\n{body}    return x;\n}}\n"
    )


def _draws(problem: Problem) -> bool:
    return "dropout_probability" in problem.views or "rounding_seed" in problem.views


def _row_major_index(problem: Problem) -> str:
    return f"((ulong)b * M + m) * {'(N / 2)' if glu_of(problem.post_ops) else 'N'} + n"


def _vector_steps(
    problem: Problem, fetched: Mapping[str, str], reciprocal: str | None = None
) -> list[str]:
    if not _draws(problem):
        return _steps(problem, "8", fetched, reciprocal)
    lanes = (f"epilogue(ARGS, x.s{lane}, b, m, n + {lane})" for lane in range(8))
    return [f"x = (real8)({', '.join(lanes)});"]


def _steps(
    problem: Problem, width: str, fetched: Mapping[str, str], reciprocal: str | None = None
) -> list[str]:
    """`fetched` is C for operands that are loaded already, and `reciprocal` for 1 / dst's scale."""
    views, place = problem.views, _row_major_index(problem)

    def load(name: str) -> str:
        return fetched.get(name, f"{name}_load{width}(b, m, n)")

    steps = []
    if "bias" in views and not glu_of(problem.post_ops):
        steps.append(f"x += {load('bias')};")
    if "dropout_probability" in views:
        offset = "dropout_offset_get(0)" if "dropout_offset" in views else "0"
        steps += [
            "const float p = dropout_probability_get(0);",
            f"const uint draw = philox(dropout_seed_get(0), {offset}, {place});",
            "const bool keep = dropout_keeps(draw, p);",
            "x = keep ? x * (1.0f / (1.0f - p)) : (real)0;",
        ]
        if "dropout_mask" in views:
            steps.append("dropout_mask_put(dropout_mask_offset(b, m, n), keep);")
    for index, post_op in enumerate(problem.post_ops):
        name = f"post_op_{index}"
        if isinstance(post_op, Eltwise):
            steps.append(f"x = {eltwise_call(post_op, 'x')};")
        elif name in views:
            update = _update(post_op, load(f"{name}_cond"), load(f"{name}_scale"))
            steps.append(f"{{ const T y = {load(name)}; x = {update}; }}")
    if problem.dst_mode != "static":
        limit = real_literal(largest(problem.dst.dtype))
        steps += [
            f"x *= {reciprocal or '(T)1 / ' + load('dst_scales')};",
            f"x = x > {limit} ? (T){limit} : x < -{limit} ? (T)-{limit} : x;",
        ]
    elif "dst_scales" in views:
        steps.append(f"x *= {reciprocal};" if reciprocal else f"x /= {load('dst_scales')};")
    if "dst_zero_points" in views:
        steps.append(f"x += {load('dst_zero_points')};")
    if "rounding_seed" in views:
        steps += _stochastic_rounding(problem.dst.dtype, place)
    return steps


def _update(post_op: PostOp, condition: str, runtime_scale: str) -> str:
    if isinstance(post_op, Binary):
        return f"binary_{post_op.alg}(x, y)"
    if isinstance(post_op, Prelu):
        return "x > (T)0 ? x : x * y"
    if isinstance(post_op, Select):
        return f"{condition} != (T)0 ? x : y"
    assert not isinstance(post_op, Eltwise | Glu)
    scale = runtime_scale if post_op.scale == RUNTIME else real_literal(post_op.scale)
    return f"x + {scale} * (y - {real_literal(post_op.zero_point)})"


def _stochastic_rounding(dtype: DType, place: str) -> list[str]:
    # A stream of its own, so that one seed for dropout and rounding gives unrelated draws.
    draw = f"philox((uint)rounding_seed_get(0), ~0UL, {place})"
    if dtype.is_integer:
        return [f"x = round_stochastically(x, 1, {draw});"]
    if dtype.bits >= 32:
        return []
    info = ml_dtypes.finfo(dtype.numpy)
    limit = real_literal(largest(dtype))
    return [f"x = round_float_stochastically(x, {info.nmant}, {info.minexp}, {limit}, {draw});"]
