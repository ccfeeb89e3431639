import functools

import attrs
import ptxas
import pytest
import simulated_gpu

import dnnpy as dnn
from dnnpy._runtime.engine import backend_of


@functools.cache
def posing_as(first, name):
    """A stream of this GPU, whose facts are those of a set-up that it can stand for."""
    # A new OpenCL context would take half a gigabyte of the GPU.
    engine = dnn.Engine.from_context(first.context) if first.runtime == "opencl" else dnn.Engine()
    wanted = ptxas.SETUPS[name]
    own = backend_of(engine).facts
    if wanted.nvidia_sm > own.nvidia_sm or wanted.nvidia_sm == 90 != own.nvidia_sm:
        return None
    if not (12, 5) <= wanted.cuda_version <= own.cuda_version:
        return None
    backend_of(engine).facts = attrs.evolve(
        own,
        nvidia_sm=wanted.nvidia_sm,
        cuda_version=wanted.cuda_version,
        dynamic_shared=min(own.dynamic_shared, wanted.dynamic_shared),
    )
    return dnn.Stream(engine)


@pytest.fixture
def simulator(engine, setup, monkeypatch):
    """None where there is a real GPU."""
    if backend_of(engine).facts.nvidia_sm:
        return None
    if not simulated_gpu.IS_AVAILABLE:
        pytest.skip("needs an NVIDIA GPU, or clang-15, libclc-15, gcc, tcc and ptxas")
    facts = attrs.evolve(ptxas.SETUPS[setup], compute_units=8)
    return simulated_gpu.SimulatedGpu(facts).install(monkeypatch)


@pytest.fixture
def nvidia(engine, simulator, setup):
    """A stream of the test's `setup`, a name in ptxas.SETUPS: real if possible, or simulated."""
    if simulator:
        return dnn.Stream(dnn.Engine("gpu", runtime="cuda"))
    return posing_as(engine, setup) or pytest.skip(f"this GPU cannot stand for {setup}")
