"""Convolutions and deconvolutions, judged by torch in float64."""

import numpy as np
import torch
from harness import assert_within, dequantized, execute, random_arguments

import dnnpy as dnn
from dnnpy import Attr, Quant
from dnnpy import MemoryDesc as Desc
from dnnpy.post_ops import Eltwise, Sum

CONV, DECONV = dnn.ConvolutionDesc, dnn.DeconvolutionDesc


def problem(
    kind, n, channels, sizes, kernel, types="f32:f32:f32", tags="any:any:any", *, groups=None,
    strides=1, padding=0, dilation=1, bias=False, **attr,
):  # fmt: skip
    """`channels` are those of a group, in and out. `sizes` are those of the larger side."""
    rank, count = len(sizes), groups or 1
    pairs = np.broadcast_to(
        np.reshape(padding, (-1, 2) if np.ndim(padding) == 2 else (-1, 1)), (rank, 2)
    )
    room = np.array(sizes) + pairs.sum(axis=1) - (np.array(kernel) - 1) * dilation - 1
    sides = [tuple(sizes), tuple((room // strides + 1).tolist())][:: 1 if kind is CONV else -1]
    filters = (*[groups] * bool(groups), channels[1], channels[0], *kernel)
    dims = (n, count * channels[0], *sides[0]), filters, (n, count * channels[1], *sides[1])
    descs = map(Desc, dims, types.split(":"), tags.split(":"))
    options = {"strides": strides, "padding": pairs.tolist(), "dilation": dilation}
    tensors = dict(zip(("src", "weights", "dst"), descs, strict=True))
    return kind, tensors | options | {
        "bias": Desc(dims[2][1:2], "f32") if bias else None,
        "attr": Attr(**attr),
    }


def by_torch(kind, src, weights, shape, arguments):
    src, weights, rank = torch.tensor(src), torch.tensor(weights), src.ndim - 2
    weights = weights.reshape(-1, *weights.shape[-rank - 2 :])
    options = {
        "stride": arguments["strides"],
        "dilation": arguments["dilation"],
        "groups": len(weights),
    }
    pads = [side for pair in reversed(arguments["padding"]) for side in pair]
    if kind is CONV:
        convolve = getattr(torch.nn.functional, f"conv{rank}d")
        return convolve(
            torch.nn.functional.pad(src, pads), weights.flatten(0, 1), **options
        ).numpy()
    convolve = getattr(torch.nn.functional, f"conv_transpose{rank}d")
    whole = convolve(src, weights.transpose(1, 2).flatten(0, 1), **options)
    whole = torch.nn.functional.pad(whole, (0, 16) * rank).numpy()
    return whole[
        (
            ...,
            *(
                slice(p[0], p[0] + size)
                for p, size in zip(arguments["padding"], shape[2:], strict=True)
            ),
        )
    ]


def check_convolution(pd, stream, rng, arguments, descs=None):
    values = random_arguments(rng, {**pd.args, **(descs or {})})
    result = execute(pd, stream, values, descs)["dst"]
    src, weights = (dequantized(values, pd.attr, name) for name in ("src", "weights"))
    exact, size = (
        by_torch(type(pd), f(src), f(weights), result.shape, arguments) for f in (np.array, np.abs)
    )
    bias = np.reshape(values.get("bias", 0), (-1, *[1] * (src.ndim - 2)))
    error = (size * (4 + (weights.size / result.shape[1]) ** 0.5) + abs(bias)) * 2**-23
    if pd.args["dst"].dtype == "s32" and not (pd.attr.scales or "bias" in values):
        np.testing.assert_array_equal(result, exact)
    assert_within(result, exact + bias, error, values, pd.attr, pd.args["dst"].dtype)


HALVES, RESIDUAL = "f16:f16:f16", [Sum(), Eltwise("relu")]
LAYERS = {
    "3x3": problem(
        CONV, 3, (64, 72), (9, 11), (3, 3), HALVES, padding=1, bias=True, post_ops=RESIDUAL
    ),
    "3x3 of few channels": problem(
        CONV, 2, (24, 136), (13, 7), (3, 3), HALVES, padding=1, dilation=2
    ),
    "long K": problem(CONV, 1, (256, 32), (7, 7), (3, 3), "f16:f16:f32", padding=1),
    "strided 1x1": problem(CONV, 5, (128, 264), (14, 14), (1, 1), HALVES, strides=2),
    "stem": problem(
        CONV, 2, (3, 64), (23, 20), (7, 7), HALVES, "abcd:any:any", strides=2, padding=3
    ),
    "channels first": problem(CONV, 2, (40, 24), (6, 7), (3, 3), HALVES, "abcd:any:any", padding=1),
    "odd groups of s8 weights": problem(
        CONV, 2, (5, 24), (9, 7), (3, 2), "f16:s8:f16", groups=3, scales={"weights": Quant(0b11)}
    ),
    "int8 stem": problem(CONV, 1, (3, 16), (23, 20), (7, 7), "s8:s8:s32", strides=2, padding=3),
    "int8 in groups": problem(
        CONV,
        2,
        (32, 40),
        (6, 7),
        (2, 3),
        "u8:s8:f32",
        groups=3,
        strides=(2, 1),
        padding=1,
        scales={"weights": Quant(0b11)},
    ),
    "volume": problem(CONV, 1, (16, 24), (4, 5, 6), (2, 3, 2), HALVES, padding=1),
    "odd deconvolution": problem(DECONV, 2, (5, 24), (10, 9), (3, 4), HALVES, strides=2, padding=1),
    "deconvolution": problem(DECONV, 2, (16, 24), (10, 9), (3, 4), HALVES, strides=2, padding=1),
}
"""Between them they take every way in which the tensor-core kernels load patches."""
