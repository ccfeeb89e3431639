"""Random problems, on every kernel in `.impls`, against float64 numpy."""

from random import Random

import numpy as np
from harness import (
    assert_within,
    check_matmul,
    dequantized,
    execute,
    random_arguments,
)
from hypothesis import assume, given, note
from matmul_harness import SEEDS, each_kernel, unshrunk
from random_matmuls import ALL_LAYOUTS, PLAIN, random_matmul, random_reorder, with_runtime_values

import dnnpy as dnn


def some_matmul(random, layouts):
    ms, ns = (1, 2, 5, 8, 9, 16, 17, 33, 70, 130), (1, 5, 8, 16, 31, 32, 40, 64, 72, 136)
    ks, groups = (1, 7, 16, 32, 33, 64, 96, 100, 128, 160, 256, 520), (1, 5, 16, 32, 32, 64, 128)
    return random_matmul(random, ms, ks, ns, groups, layouts)


def noted_kernels(engine, problem, kind=dnn.MatmulDesc, misalign=False):
    """A kernel may refuse a misaligned buffer at the call, so there dispatch keeps its choice."""
    note(repr(problem))
    try:
        descriptors = [kind(engine, **problem)] if misalign else each_kernel(engine, problem, kind)
    except dnn.Unimplemented as error:
        assume("cl_khr_fp64" not in str(error))
        raise
    for pd in descriptors:
        note(pd.impl)
        yield pd


@unshrunk(5)
@given(SEEDS)
def test_every_gemm_kernel_equals_the_reference(stream, seed):
    random = Random(seed)
    problem, misalign = some_matmul(random, ALL_LAYOUTS), random.random() < 0.15
    for pd in noted_kernels(stream.engine, problem, misalign=misalign):
        check_matmul(pd, stream, np.random.default_rng(seed), misalign=misalign)


@unshrunk(1)
@given(SEEDS)
def test_runtime_extents_and_strides_change_no_result(stream, seed):
    random = Random(seed)
    known = dnn.MatmulDesc(stream.engine, **some_matmul(random, PLAIN), impl="ref")
    problem = with_runtime_values(random, known.args, known.attr)
    note(repr(known.args))
    for pd in noted_kernels(stream.engine, problem):
        descs = {name: known.args[name] for name, desc in pd.args.items() if desc.nbytes < 0}
        check_matmul(pd, stream, np.random.default_rng(seed), descs)


@unshrunk(8)
@given(SEEDS)
def test_every_reorder_kernel_equals_the_reference(stream, seed):
    random = Random(seed)
    problem, misalign = random_reorder(random), random.random() < 0.15
    for pd in noted_kernels(stream.engine, problem, dnn.ReorderDesc, misalign):
        values = random_arguments(np.random.default_rng(seed), pd.args)
        result = execute(pd, stream, values, misalign=misalign)["dst"]
        exact = dequantized(values, pd.attr, "src")
        assert_within(result, exact, abs(exact) * 2.0**-22, values, pd.attr, pd.args["dst"].dtype)
