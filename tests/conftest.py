import collections
import functools
import math
import os
import zlib

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import dnnpy as dnn

_relaxed = {"deadline": None, "suppress_health_check": list(HealthCheck), "database": None}
settings.register_profile("quick", max_examples=25, derandomize=True, **_relaxed)
settings.register_profile("all", max_examples=100, derandomize=True, **_relaxed)
settings.register_profile("long", max_examples=3000, **_relaxed)
# On several threads, torch's first cos or exp is now and then off by 1e-4 (pytorch issue 188792).
os.environ["OMP_NUM_THREADS"] = "1"
# Or jax takes three quarters of a GPU's memory at its first array, and keeps it.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
# A wrong kernel must fail its tests, and not be replaced by the next.
os.environ.setdefault("DNNPY_CHECK_KERNELS", "0")


def pytest_addoption(parser):
    parser.addoption("--simulated-cuda", action="store_true", help="see support/simulated_cuda.py")
    parser.addoption("--all", action="store_true", help="run every case, and not a sample")
    parser.addoption("--sample", type=int, default=0, metavar="N", help="run another sample")


def pytest_configure(config):
    profile = "all" if config.getoption("--all") else "quick"
    settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", profile))
    if config.getoption("--simulated-cuda"):
        from simulated_cuda import SimulatedDriver

        SimulatedDriver().install(pytest.MonkeyPatch())
        os.environ.update(DNNPY_RUNTIME="cuda", DNNPY_DEVICE="gpu")


def sampling_step(item):
    """Compiling takes the time, so by default a test that runs kernels is sampled."""
    if marker := item.get_closest_marker("sampled"):
        return marker.args[0]
    return 3 if {"stream", "device"} & set(item.fixturenames) else 1


def pytest_collection_modifyitems(config, items):
    """Of each test it keeps one case in `sampling_step`, at least one, and always the same."""
    if config.getoption("--all") or any("::" in argument for argument in config.args):
        return
    cases, dropped = collections.defaultdict(list), set()
    for item in items:
        cases[item.nodeid.partition("[")[0]].append(item)
    for own in cases.values():
        # Not every n-th: that would keep one value of a parameter that has n.
        own.sort(key=lambda item: zlib.crc32(item.nodeid.encode()))
        count = math.ceil(len(own) / sampling_step(own[0]))
        first = count * config.getoption("--sample") % len(own)
        dropped.update((own[first:] + own[:first])[count:])
    config.hook.pytest_deselected(items=[*dropped])
    items[:] = [item for item in items if item not in dropped]


@functools.cache
def shared_stream(runtime):
    return dnn.Stream(dnn.Engine(runtime=runtime))


@pytest.fixture(autouse=True)
def runtime(request, monkeypatch):
    """A test of pyopencl's own objects runs under OpenCL, whatever DNNPY_RUNTIME says."""
    if request.node.get_closest_marker("opencl") and os.environ.get("DNNPY_RUNTIME"):
        monkeypatch.setenv("DNNPY_RUNTIME", "opencl")
        if request.config.getoption("--simulated-cuda"):
            monkeypatch.delenv("DNNPY_DEVICE")
        stream = shared_stream("opencl")
        request.node.funcargs.update(stream=stream, engine=stream.engine)


@pytest.fixture(scope="session")
def engine():
    return dnn.Engine()


@pytest.fixture(scope="session")
def stream(engine):
    return dnn.Stream(engine)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
