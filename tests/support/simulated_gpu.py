"""An NVIDIA GPU of any generation on the CPU, under the CUDA runtime: its kernels' PTX is run.

It shows wrong values, bad shared addresses and hangs. It says nothing of speed or of races.
"""

import ctypes
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import ptx_to_c
import ptxas
from cuda.bindings import driver
from simulated_cuda import RESULT, SimulatedDriver

from dnnpy._runtime.cuda import backend, program, ptx

IS_AVAILABLE = bool(ptxas.IS_AVAILABLE and shutil.which("gcc") and shutil.which("tcc"))
_HERE = Path(__file__).parent


def _library(command, text, mode=ctypes.RTLD_LOCAL):
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, "k.c"), Path(folder, "k.so")
        source.write_text(text)
        subprocess.run(
            [*command.split(), "-w", "-shared", f"-I{_HERE}", source, "-o", library, "-lm"],
            check=True,
        )
        return ctypes.CDLL(library, mode)


@functools.cache
def _machine():
    text = (_HERE / "ptx_machine.c").read_text()
    return _library("gcc -O2 -fPIC -fno-strict-aliasing", text, ctypes.RTLD_GLOBAL)


class _Function:
    def __init__(self, module, entry):
        self.machine, self.dynamic_limit = _machine(), 0
        self.translation = ptx_to_c.translate(module, entry)
        self.library = _library("tcc", self.translation.text)


class SimulatedGpu(SimulatedDriver):
    def __init__(self, facts):
        super().__init__()
        self.facts = facts
        self.resident = 2 * facts.compute_units
        """The work-groups that run at once."""

    def install(self, monkeypatch):
        super().install(monkeypatch)
        monkeypatch.setenv("DNNPY_DISK_CACHE", "0")
        monkeypatch.setattr(program, "translate", ptx.translate)
        monkeypatch.setattr(backend, "facts_of", lambda device: self.facts)
        monkeypatch.setattr(
            backend, "compile_to_binary", lambda _, text: ptxas.compile_to_ptx(text, self.facts)
        )
        return self

    def cuDeviceGetAttribute(self, which, ordinal):
        return self.facts.dynamic_shared if "SHARED" in which.name else self.facts.compute_units

    def cuModuleLoadDataEx(self, image, count, options, values):
        return image[:-1].decode()

    def cuModuleGetFunction(self, module, name):
        return _Function(module, name.decode())

    def cuFuncSetAttribute(self, function, which, value):
        function.dynamic_limit = value
        return RESULT.CUDA_ERROR_INVALID_VALUE if value > self.facts.dynamic_shared else None

    def cuLaunchKernelEx(self, config: driver.CUlaunchConfig, function, parameters, extra):
        sizes = [
            getattr(config, f"{part}Dim{axis}") for part in ("block", "grid") for axis in "XYZ"
        ]
        _, words, shared_bytes = function.translation
        stride_unit = 16 if self.facts.cuda_version < (12, 5) else 1
        if config.sharedMemBytes > function.dynamic_limit or function.machine.launch(
            function.library.kernel, ctypes.c_void_p(parameters), (ctypes.c_int * 6)(*sizes), words,
            shared_bytes + config.sharedMemBytes, self.resident, stride_unit,
        ):  # fmt: skip
            return RESULT.CUDA_ERROR_LAUNCH_FAILED
