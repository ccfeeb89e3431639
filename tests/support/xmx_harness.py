"""Problems for the XMX kernels, and engines that emulate them with the tiles of any GPU."""

import contextlib
import re

import attrs
import ocloc
import pytest
from fc_harness import LAYERS, grouped
from random_matmuls import ALL_LAYOUTS, PLAIN, random_matmul, with_runtime_values

import dnnpy as dnn
from dnnpy import Attr, MemoryDesc, Quant
from dnnpy.post_ops import Binary, Glu

BREACH = "undefined on a GPU"
KINDS = LAYERS | {
    "bf16": ("bf16", "bf16", "bf16", Attr(post_ops=[Binary("add", MemoryDesc((1, 1), "f32"))])),
    "gated": (
        "bf16",
        "s4",
        "bf16",
        Attr(scales={"weights": grouped(64, "bf16")}, post_ops=[Glu("swish", 1)]),
    ),
    "nvfp4": ("f16", "f4_e2m1", "f16", Attr(scales={"weights": grouped(16, "f8_e4m3")})),
    "fp8": ("bf16", "f8_e4m3", "bf16", Attr(scales={"weights": grouped(128, "f32")})),
    "fp8 blocks": (
        *("f8_e4m3", "f8_e5m2", "f32"),
        Attr(scales={"src": grouped(64, "f32"), "weights": grouped(128, "f32")}),
    ),
    "u8 weights": ("f16", "u8", "f32", Attr(zero_points={"weights": Quant(mask=1, dtype="u8")})),
    "s8": ("s8", "s8", "f16", Attr(scales={"src": Quant(mask=1), "weights": Quant(mask=1)})),
    "zero points": (
        *("u8", "u8", "f32"),
        Attr(
            scales={"weights": Quant(mask=1)},
            zero_points={"src": Quant(mask=1), "weights": Quant(mask=1)},
        ),
    ),
    "w4a8": (
        *("s8", "u4", "f16"),
        Attr(
            scales={"src": Quant(mask=1), "weights": grouped(128, "f16")},
            zero_points={"weights": grouped(128, "u4")},
        ),
    ),
    "reductions": (
        *("u8", "u8", "f32"),
        Attr(
            zero_points={"src": Quant(), "weights": grouped(64, "u8")},
            precomputed_reductions={"src": grouped(64, "s32")},
        ),
    ),
}


def layer(engine, kind, rows, inputs, outputs, impl=None, tag="any"):
    src, weights, dst, attr = KINDS[kind]
    columns = outputs // 2 if kind == "gated" else outputs
    return dnn.FullyConnectedDesc(
        engine,
        MemoryDesc((rows, inputs), src),
        MemoryDesc((outputs, inputs), weights, tag),
        MemoryDesc((rows, columns), dst),
        None if dst == "s32" else MemoryDesc((outputs,), "f32"),
        attr,
        impl=impl,
    )


def emulator(engine, units=1):
    """One compute unit gets the largest tiles, and hundreds get the most splits."""
    facts = engine._backend.facts
    if facts.kind != "cpu" or "cl_intel_subgroups" not in facts.extensions:
        pytest.skip("only Intel's CPU runtime emulates XMX")
    return ocloc.pretend(engine, attrs.evolve(facts, compute_units=units))


def constants(pd):
    """Those of the last program."""
    source = ocloc.program_texts(pd)[-1].source
    return dict(re.findall(r"^#define (\w+) (\w+)$", source.partition("typedef")[0], re.MULTILINE))


def random_forced_matmul(random, engine, impl, at_runtime=False):
    """A descriptor that `impl` accepts, and the real descriptors of its arguments.

    Most sizes allow the direct loads, and some allow none.
    """
    sizes = (1, 3, 8, 13, 30, 40, 70, 140), (5, 64, 80, 130, 144, 256, 576), (7, 16, 40, 72, 144)
    while True:
        layouts = PLAIN if at_runtime else ALL_LAYOUTS
        problem = random_matmul(random, *sizes, (16, 32, 32, 64, 96, 128), layouts)
        if at_runtime and problem["weights"].is_any:
            continue
        with contextlib.suppress(dnn.Unimplemented):
            pd = dnn.MatmulDesc(engine, **problem, impl=impl)
            descs = {name: desc for name, desc in pd.args.items() if name != "scratchpad"}
            if at_runtime:
                pd = dnn.MatmulDesc(
                    engine, **with_runtime_values(random, pd.args, pd.attr), impl=impl
                )
            return pd, descs


@pytest.fixture(autouse=True)
def no_breach(capfd):
    """A prefetch that breaks a rule changes no result, so the report itself must fail the test."""
    yield
    assert BREACH not in capfd.readouterr().out
