"""Judges the layers of vision and encoder models by torch in float64."""

import harness
import numpy as np
import pytest
from hypothesis import strategies as st

import dnnpy as dnn
from dnnpy.post_ops import Binary, Eltwise, Sum

torch = pytest.importorskip("torch")
functional = torch.nn.functional
ULP = 2.0**-23


def each_kernel(kind, *args, **options):
    impls = kind(*args, **options).impls
    assert len(impls) >= 2
    return [kind(*args, **options, impl=impl) for impl in impls]


def check(pd, stream, values, exact, error, descs=None):
    result = harness.execute(pd, stream, values, descs)["dst"]
    try:
        harness.assert_within(
            result, np.asarray(exact), error, values, pd.attr, pd.args["dst"].dtype
        )
    except AssertionError as fault:
        fault.add_note(repr(pd))
        raise


def tags(rank):
    space = "cde"[: rank - 2]
    return st.sampled_from([f"ab{space}", f"a{space}b", f"aB{space}16b", "any"])


TYPES = st.sampled_from(["f32:f32", "f16:f16", "bf16:f32", "s8:f32", "f32:u8"])


@st.composite
def tensors(draw, src, dst):
    """The descriptors of src and dst, and an Attr."""
    types = draw(TYPES).split(":")
    layouts = draw(tags(len(src))), draw(st.just("any") | tags(len(src)))
    operand = dnn.MemoryDesc((1, dst[1], *[1] * (len(dst) - 2)), "f32")
    fused = [Binary("mul", operand), Sum(0.5), Eltwise("relu", 0.25)]
    attr = dnn.Attr(post_ops=draw(st.sampled_from([[], fused])))
    return *map(dnn.MemoryDesc, (src, dst), types, layouts), attr
