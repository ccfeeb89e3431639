import pytest

import dnnpy as dnn


@pytest.fixture(scope="module")
def stream(engine):
    if engine.kind == "cpu":
        return dnn.Stream(engine)
    try:
        return dnn.Stream(dnn.Engine("cpu"))
    except dnn.DeviceError:
        pytest.skip("there is no OpenCL CPU device")
