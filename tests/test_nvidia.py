"""The NVIDIA kernels: run where there is such a GPU, and compiled wherever the compilers are."""

import pytest
from harness import check_matmul
from nvidia_cases import DENSE, PACKED

import dnnpy as dnn

CASES = PACKED | DENSE


@pytest.fixture
def gpu_stream(stream):
    if stream.engine._facts.nvidia_sm < 80:
        pytest.skip("needs an NVIDIA GPU with tensor cores")
    return stream


def check_named(stream, rng, problem, impl, **options):
    pd = dnn.MatmulDesc(stream.engine, **problem, impl=impl)
    check_matmul(pd, stream, rng, **options)


@pytest.mark.parametrize("name", [*PACKED, "bf16 few tokens", "f16 K innermost"])
def test_decode(gpu_stream, rng, name):
    check_named(gpu_stream, rng, CASES[name], "mma_decode")


@pytest.mark.parametrize("name", CASES)
def test_wgmma(gpu_stream, rng, name):
    if gpu_stream.engine._facts.nvidia_sm != 90:
        pytest.skip("needs Hopper")
    check_named(gpu_stream, rng, CASES[name], "wgmma")
