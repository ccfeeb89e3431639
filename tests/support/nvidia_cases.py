"""Problems that between them take every path of the NVIDIA kernels."""

import numpy as np

from dnnpy import Attr, Quant
from dnnpy import MemoryDesc as Desc
from dnnpy.post_ops import Binary, Eltwise, Glu, Prelu, Select, Sum


def quantized(
    m, k, n, src="f16", weights="u4", group=128, scale=None, zero="same", tag=None, **more
):
    mask, groups = (3, (group, 1)) if group else (2, None)
    zero_points = {"weights": Quant(mask, groups, weights if zero == "same" else zero, tag=tag)}
    attr = Attr(
        scales={"weights": Quant(mask, groups, scale or src, tag=tag), **more.pop("scales", {})},
        zero_points=zero_points if zero else None,
        post_ops=more.pop("post_ops", ()),
    )
    return {
        "src": Desc((m, k), src),
        "weights": Desc((k, n), weights, "any"),
        "dst": Desc((m, n), src),
        "attr": attr,
    } | more


def w4a8(m, k, n, src="s8", weights="u4", group=128, token_group=None, zero="same", **more):
    """Bytes with a scale for each token, or each group of one, by 4-bit weights."""
    scales = {"src": Quant(3, (1, token_group)) if token_group else Quant(1)}
    more = {"dst": Desc((m, n), "f16")} | more
    return quantized(m, k, n, src, weights, group, "f16", zero, "any", scales=scales, **more)


def blocks(m, k, n, src, scheme):
    """Weights in one of the block formats of GGUF and safetensors files."""

    def by(rows, dtype, columns=1):
        return {"weights": Quant(3, (rows, columns), dtype, tag="any")}

    def two_levels(low):
        return Attr(low, super_scales=by(256, "f16"), mins=low, super_mins=by(256, "f16"))

    nf4 = np.tan(np.linspace(-1, 1, 16)) / 1.6
    weights, attr = {
        "q2_k": ("u4", two_levels(by(16, "u4"))),
        "q4_k": ("u4", two_levels(by(32, "u8"))),
        "q5_1": ("u8", Attr(by(32, "f16"), mins=by(32, "f16"))),
        "q6_k": ("s8", Attr(by(16, "s8"), super_scales=by(256, "f16"))),
        "nvfp4": ("f4_e2m1", Attr(by(16, "f8_e4m3"), super_scales={"weights": Quant()})),
        "nf4": ("u4", Attr(by(64, "f32"), codebooks={"weights": nf4})),
        "e4m3": ("f8_e4m3", Attr(by(128, "f32", 128))),
        "e5m2": ("f8_e5m2", Attr({"weights": Quant(2)})),
    }[scheme]  # fmt: skip
    return dense(m, k, n, f"{src}:{weights}:f32", (None, "any", None)) | {"attr": attr}


def fp8_blocks(m, k, n):
    scales = {"src": Quant(3, (1, 128)), "weights": Quant(3, (128, 128))}
    types, tags = "f8_e4m3:f8_e4m3:f32", (None, "ba", None)
    return dense(m, k, n, types, tags, scales=scales, accumulation="relaxed")


def dense(m, k, n, types="f16:f16:f16", tags=(None, None, None), **attr):
    descs = map(Desc, ((m, k), (k, n), (m, n)), types.split(":"), tags)
    return dict(zip(("src", "weights", "dst"), descs, strict=True)) | {"attr": Attr(**attr)}


def fused(m, n, dtype="f16"):
    chain = [Eltwise("swish", 1), Binary("mul", Desc((m, n), dtype)), Sum(0.5)]
    return {"bias": Desc((1, n), "f32"), "post_ops": chain}


def gated(problem, *later, tag=None, **more):
    """The same product, under SwiGLU and the `later` post-ops."""
    (m, n), attr = problem["dst"].dims, problem["attr"]
    post_ops = [Glu("swish", 1), *later]
    return problem | more | {
        "dst": Desc((m, n // 2), problem["dst"].dtype, tag),
        "attr": Attr(attr.scales, attr.zero_points, post_ops=post_ops),
    }  # fmt: skip


def batched(src, weights, dst, weights_type="bf16", tag=None, **attr):
    return {
        "src": Desc(src, "bf16"),
        "weights": Desc(weights, weights_type, tag),
        "dst": Desc(dst, "bf16"),
        "attr": Attr(**attr),
    }


PACKED = {
    "u4 one token": quantized(1, 4096, 256, tag="any"),
    "u4 bf16": quantized(16, 1024, 512, "bf16", tag="any"),
    "u4 fused": quantized(13, 1152, 320, group=64, **fused(13, 320)),
    "u4 fused prompt": quantized(300, 1152, 320, "bf16", group=64, **fused(300, 320, "bf16")),
    "u4 ragged": quantized(7, 333, 77, group=32),
    "u4 ragged prompt": quantized(141, 333, 77, "bf16", group=32, tag="any"),
    "u4 partial group": quantized(40, 576, 192, tag="ba"),
    "u4 f32 scales, s32 zero points": quantized(33, 512, 264, scale="f32", zero="s32"),
    "u4 float zero points": quantized(9, 512, 128, "bf16", zero="bf16", group=32),
    "u4 per channel": quantized(70, 640, 96, group=None, scale="f32", scales={"src": Quant(1)}),
    "u4 many tiles": quantized(1300, 256, 4000, dst=Desc((1300, 4000), "f32")),
    "s4 symmetric": quantized(64, 2048, 256, weights="s4", zero=None),
    "s4 bf16": quantized(5, 768, 64, "bf16", "s4", group=96),
    "u8": quantized(20, 512, 160, weights="u8"),
    "u8 bf16": quantized(3, 512, 160, "bf16", "u8", group=64),
    "u8 bf16 symmetric": quantized(130, 256, 64, "bf16", "u8", zero=None),
    "s8": quantized(100, 544, 100, weights="s8", group=32),
    "s8 bf16 per channel": quantized(8, 512, 160, "bf16", "s8", group=None, zero=None),
    "mxfp4": quantized(12, 512, 128, weights="f4_e2m1", group=32, scale="e8m0", zero=None),
    "mxfp4 bf16": quantized(90, 512, 128, "bf16", "f4_e2m1", group=32, scale="e8m0", zero=None),
    "u4 gated": gated(quantized(1, 4096, 512, tag="any")),
    "u4 gated prompt": gated(quantized(300, 1152, 640, "bf16", tag="any")),
    "u4 gated ragged": gated(
        quantized(13, 333, 78, group=None, scale="f32", scales={"src": Quant(1)}),
        Binary("mul", Desc((13, 39), "f16")),
        Sum(0.5),
        bias=Desc((1, 78), "f32"),
    ),
    "u4 in groups of 16": quantized(9, 336, 96, group=16, tag="any"),
    "q2_k": blocks(3, 512, 96, "f16", "q2_k"),
    "q4_k": blocks(1, 768, 160, "bf16", "q4_k"),
    "q4_k prompt": blocks(150, 512, 200, "bf16", "q4_k"),
    "q5_1": blocks(20, 160, 77, "bf16", "q5_1"),
    "q6_k": blocks(70, 512, 96, "bf16", "q6_k"),
    "nvfp4": blocks(12, 272, 128, "bf16", "nvfp4"),
    "nf4": blocks(5, 448, 96, "f16", "nf4"),
    "nf4 prompt": blocks(200, 256, 136, "bf16", "nf4"),
    "e4m3 weights": blocks(7, 400, 264, "f16", "e4m3"),
    "e4m3 weights, bf16": blocks(90, 384, 264, "bf16", "e4m3"),
    "e5m2 weights": blocks(40, 96, 64, "f16", "e5m2"),
    "e5m2 weights, bf16": blocks(2, 96, 64, "bf16", "e5m2"),
    "w4a8": w4a8(3, 1152, 200),
    "w4a8 prompt": w4a8(150, 640, 264, weights="s4", zero=None),
    "w4a8 in groups": w4a8(13, 480, 96, "u8", "s4", 32, 32),
    "w4a8 gated prompt in groups": gated(w4a8(70, 512, 272, group=64, token_group=128)),
    "batched u4": batched(
        (3, 20, 256), (3, 256, 96), (3, 20, 96), "u4", "any", scales={"weights": Quant(7, (64, 1))}
    ),
}

DENSE = {
    "f16": dense(256, 512, 512),
    "f16 K innermost": dense(250, 520, 504, tags=(None, "ba", None)),
    "f16 all transposed": dense(200, 264, 136, tags=("ba", "ba", "ba")),
    "bf16 ragged": dense(131, 479, 203, "bf16:bf16:f32"),
    "bf16 few tokens": dense(5, 1000, 70, "bf16:bf16:bf16", (None, "any", None)),
    "f16 long K": dense(48, 8192, 64),
    "f16 many tiles": dense(2100, 136, 2600),
    "f16 fused": dense(140, 256, 384, post_ops=fused(140, 384)["post_ops"]),
    "f16 narrow operands": dense(
        150, 136, 200, "f16:f16:f32",
        post_ops=[Binary("add", Desc((150, 200), "s4")), Binary("mul", Desc((150, 1), "s8")),
                  Select(Desc((150, 200), "bf16", "ba"), Desc((150, 200), "s8")), Prelu(2)],
    ),
    "f16 gated": gated(dense(140, 256, 400), Sum(), bias=Desc((1, 400), "f16")),
    "f16 gated to u4": gated(dense(70, 64, 144, "f16:f16:u4")),
    "s8 gated ragged": gated(
        dense(131, 200, 206, "s8:s8:f32", scales={"src": Quant(1), "weights": Quant(2)}), tag="ba"
    ),
    "f16 to u4": dense(70, 64, 72, "f16:f16:u4"),
    "tf32": dense(150, 300, 140, "f32:f32:f32", fpmath="tf32"),
    "s8 exact": dense(200, 2048, 300, "u8:s8:s32", (None, "ba", None)),
    "s8 scaled": dense(130, 200, 264, "s8:s8:f16", scales={"src": Quant(1), "weights": Quant(2)}),
    "s8 to s8": dense(
        130, 192, 136, "s8:s8:s8", (None, "ba", None), scales={"weights": Quant(2), "dst": Quant()},
        post_ops=[Eltwise("linear", 2**-12)],
    ),
    "f16 to u8": dense(70, 72, 136, "f16:f16:u8", zero_points={"dst": Quant()}),
    "s8 by u4": dense(64, 256, 64, "s8:u4:s32"),
    "fp8": dense(140, 384, 136, "f8_e4m3:f8_e5m2:f32", scales={"src": Quant()}),
    "mxfp8": dense(
        70, 256, 72, "f8_e4m3:f4_e2m1:f32",
        scales={"src": Quant(3, (1, 32), "e8m0"), "weights": Quant(3, (32, 1), "e8m0")},
    ),
    "plain u4": quantized(100, 200, 90, group=40) | {"weights": Desc((200, 90), "u4", "ba")},
    "attention": batched((2, 3, 100, 64), (2, 1, 64, 104), (2, 3, 100, 104), tag="abdc"),
    "two-way broadcast": batched((2, 1, 70, 72), (1, 3, 72, 40), (2, 3, 70, 40)),
    "broadcast copies": batched((2, 1, 70, 33), (1, 3, 33, 41), (2, 3, 70, 41)),
}  # fmt: skip

CASES = PACKED | DENSE


def suits_turing(problem):
    """fp8 and fp4 under e8m0 scales are multiplied as bf16."""
    scales = problem["attr"].scales.get("src")
    return problem["src"].dtype not in ("bf16", "f32") and not (scales and scales.dtype == "e8m0")
