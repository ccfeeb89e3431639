"""Short ways to write a matmul, and to run given values on every kernel that accepts it."""

import os

import numpy as np
from harness import check_matmul, execute, few_examples
from hypothesis import Phase, settings
from hypothesis import strategies as st

import dnnpy as dnn
from dnnpy import MemoryDesc as Desc
from dnnpy._core import host_layout
from dnnpy._core.memory_desc import layout_of, with_dtype

SEEDS = st.integers(0, 2**32)


def unshrunk(percent):
    """For examples that compile several programs: shrinking would take hours, so use a seed."""
    return settings(few_examples(percent), phases=[Phase.generate])


def dims_of(text):
    return tuple(int(extent) for extent in text.split("x"))


def matmul(shapes, types="f32:f32:f32", tags="::", bias=None, **attr):
    """MatmulDesc's arguments for shapes such as "2x3x8:1x8x5". The keywords make the Attr."""
    src, weights = map(dims_of, shapes.split(":"))
    dst = (*np.broadcast_shapes(src[:-2], weights[:-2]), src[-2], weights[-1])
    descs = zip((src, weights, dst), types.split(":"), tags.split(":"), strict=True)
    descs = [Desc(dims, dtype, tag or None) for dims, dtype, tag in descs]
    problem = dict(zip(("src", "weights", "dst"), descs, strict=True))
    return problem | {"bias": bias, "attr": dnn.Attr(**attr)}


def each_kernel(engine, problem, kind=dnn.MatmulDesc):
    return [kind(engine, **problem, impl=impl) for impl in kind(engine, **problem).impls]


def main_kernels(engine, problem, kind=dnn.MatmulDesc):
    """The chosen kernel and the reference, for code that all share. The long profile takes all."""
    descriptors = each_kernel(engine, problem, kind)
    if os.environ.get("HYPOTHESIS_PROFILE") != "long":
        del descriptors[1:-1]
    return descriptors


def check_main_kernels(stream, rng, **problem):
    for pd in main_kernels(stream.engine, problem):
        try:
            check_matmul(pd, stream, rng)
        except AssertionError as error:
            error.add_note(f"kernel: {pd.impl}")
            raise


def run(pd, stream, **values):
    """The outputs of `pd`. Each value is broadcast to its argument's dims."""
    full = {name: np.broadcast_to(value, pd.args[name].dims) for name, value in values.items()}
    return execute(pd, stream, full)


def assert_every_kernel_gives(stream, problem, values, kind=dnn.MatmulDesc, **expected):
    _assert_outputs(each_kernel(stream.engine, problem, kind), stream, values, expected)


def assert_main_kernels_give(stream, problem, values, **expected):
    _assert_outputs(main_kernels(stream.engine, problem), stream, values, expected)


def _assert_outputs(descriptors, stream, values, expected):
    """The outputs must equal `expected` exactly; NaN equals NaN."""
    for pd in descriptors:
        results = run(pd, stream, **values)
        for name, wanted in expected.items():
            wanted = np.broadcast_to(wanted, results[name].shape)
            np.testing.assert_array_equal(results[name], wanted, f"{name} of {pd.impl}")


def offsets(desc):
    """The place of each element, found by reading memory that holds 0, 1, 2 ..."""
    places = np.arange(desc.offset0 + layout_of(desc).span, dtype=np.int32)
    return host_layout.gather(with_dtype(desc, dnn.DType.s32), places.view(np.uint8), desc.offset0)
