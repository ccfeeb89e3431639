import os

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import dnnpy as dnn

_relaxed = {"deadline": None, "suppress_health_check": list(HealthCheck), "database": None}
settings.register_profile("quick", max_examples=100, derandomize=True, **_relaxed)
settings.register_profile("long", max_examples=3000, **_relaxed)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(scope="session")
def engine():
    return dnn.Engine()


@pytest.fixture(scope="session")
def stream(engine):
    return dnn.Stream(engine)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
