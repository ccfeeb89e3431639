"""Grouped matmuls, judged group by group by float64 numpy."""

import numpy as np
from harness import Guarded, assert_within, dequantized, gemm_error, random_arguments

from dnnpy import Attr, Quant
from dnnpy import MemoryDesc as Desc
from dnnpy.post_ops import Binary, Glu, Sum


def grouped(m, g, k, n, types="f16:f16:f16", tag="any", group=0, bias=False, **attr):
    src, weights, dst = types.split(":")
    if group:
        attr["scales"] = {"weights": Quant(0b111, (group, 1), "f16", tag="any")} | attr.get(
            "scales", {}
        )
        attr["zero_points"] = {"weights": Quant(0b111, (group, 1), weights, tag="any")}
    is_gated = any(isinstance(post_op, Glu) for post_op in attr.get("post_ops", ()))
    return {
        "src": Desc((m, k), src),
        "weights": Desc((g, k, n), weights, tag),
        "dst": Desc((m, n // 2 if is_gated else n), dst),
        "bias": Desc((g, n), "f32") if bias else None,
        "attr": Attr(**attr),
    }


def run_grouped(pd, stream, values, descs=None):
    descs = {**pd.args, **(descs or {})}
    guarded = {name: Guarded(pd.engine, desc, values[name]) for name, desc in descs.items()}
    primitive = pd.create_lazily()
    primitive.execute(stream, **{name: each.memory for name, each in guarded.items()})
    assert primitive.impl in pd.impls
    result = guarded["dst"].memory.numpy()
    guarded["dst"].check_surroundings(result)
    return result.astype(np.float64)


def check_grouped(pd, stream, rng, sizes, descs=None):
    values = random_arguments(rng, {**pd.args, **(descs or {})})
    ends = values["offsets"] = np.cumsum(sizes)
    result = run_grouped(pd, stream, values, descs)
    np.testing.assert_array_equal(result[ends[-1] :], values["dst"][ends[-1] :])
    src, weights = (dequantized(values, pd.attr, name) for name in ("src", "weights"))
    for g in np.flatnonzero(sizes):
        rows = slice(ends[g] - sizes[g], ends[g])

        def part(array, g=g, rows=rows):
            if array.ndim == 3 or len(array) == len(sizes) != len(src):
                return array[g]
            return array[rows] if len(array) == len(src) else array

        own = {name: part(values[name]) for name in values if name.startswith(("post_op", "dst"))}
        bias = values["bias"][g] if "bias" in values else 0
        error = (
            gemm_error(src[rows], weights[g], pd.args["src"].dtype, pd.attr) + abs(bias) * 2**-23
        )
        exact = src[rows] @ weights[g] + bias
        assert_within(result[rows], exact, error, own, pd.attr, pd.args["dst"].dtype)


FEW, MANY = [1, 0, 0, 3, 9, 0, 2], [0, 150, 1, 0, 67, 3, 0]
GPT_OSS = Glu("swish", 1.702, limit=7, shift=1)
CASES = {
    "u4, few rows": (grouped(17, 7, 256, 96, "f16:u4:f16", group=64), FEW),
    "u4 gated": (
        grouped(230, 7, 288, 300, "bf16:u4:bf16", group=32, bias=True, post_ops=[GPT_OSS]),
        MANY,
    ),
    "bf16 gated, few rows": (
        grouped(15, 7, 136, 74, "bf16:bf16:bf16", bias=True, post_ops=[Glu("swish", 1)]),
        FEW,
    ),
    "f16 with post-ops": (
        grouped(
            221, 7, 72, 140, tag="abc", bias=True,
            post_ops=[
                Binary("mul", Desc((221, 1), "f32")), Binary("add", Desc((7, 1, 140), "f16")),
                Binary("mul", Desc((7, 1), "f32")), Sum(),
            ],
        ),
        MANY,
    ),
    "int8": (
        grouped(225, 7, 160, 72, "s8:s8:f32", scales={"src": Quant(0b1), "weights": Quant(0b101)}),
        MANY,
    ),
    "many experts": (grouped(60, 70, 64, 64, "f16:u4:f32", group=32), [*[0, 1, 0] * 23, 35]),
}  # fmt: skip
