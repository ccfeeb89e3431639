"""One small product, and new processes to run it in, for the tests of the runtime."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import dnnpy as dnn

SUPPORT = Path(__file__).parent
DATA = SUPPORT.parent / "data"
PRELUDE = "import numpy as np, dnnpy as dnn\nfrom runtime_harness import *\n"


def matmul_desc(engine, m=4, k=5, n=3, dtype="f32", dst="f32", **options):
    descs = dnn.MemoryDesc((m, k), dtype), dnn.MemoryDesc((k, n), dtype)
    return dnn.MatmulDesc(engine, *descs, dnn.MemoryDesc((m, n), dst), **options)


def filled(engine, desc, value):
    return dnn.Memory.from_numpy(engine, np.full(desc.dims, value), desc)


def arguments(pd, **values):
    """Ones in every input, and zeros in every output, except where `values` says otherwise."""
    return {
        name: filled(pd.engine, desc, values.get(name, name not in pd.outputs))
        for name, desc in pd.args.items()
    }


def product_of_ones(pd, primitive=None, stream=None):
    """The set of values in dst."""
    args = arguments(pd)
    (primitive or pd.create()).execute(stream or dnn.Stream(pd.engine), **args)
    return set(args["dst"].numpy().astype(float).ravel().tolist())


def start_python(code, launcher=(), prelude=PRELUDE, cwd=None, **environment):
    folders = str(SUPPORT), str(Path(dnn.__file__).parent.parent), os.environ.get("PYTHONPATH")
    path = os.pathsep.join(filter(None, folders))
    settings = {**os.environ, "PYTHONPATH": path, "DNNPY_VERBOSE": "", **environment}
    return subprocess.Popen(
        [*launcher, sys.executable, "-c", prelude + textwrap.dedent(code)],
        env={name: str(value) for name, value in settings.items()},
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    try:
        output, errors = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == 0, output + errors
    return output.strip()


def run_python(code, **options):
    return output_of(start_python(code, **options))
