"""Builds OpenCL C, for this runtime and, as PTX, for CUDA's."""

import functools
import warnings

import pyopencl as cl

from ..failures import BuildError
from ..programs import ProgramText
from .devices import device_errors

_POCL_TOO_OLD = (
    "\n\nThis PoCL is older than the CPU. Install dnnpy's extra `cpu`, or PoCL from Debian or "
    "conda-forge."
)


def build(
    context: cl.Context, device: cl.Device, text: ProgramText, binary: bytes | None = None
) -> cl.Program:
    try:
        if binary is None:
            program = cl.Program(context, text.source)
        else:
            program = cl.Program(context, [device], [binary])
        # Intel's runtime logs every successful build. pyopencl's own disk cache stays off,
        # because its lock file stalls processes that start together.
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            program.build([*text.options, "-w"], [device], cache_dir=False)  # type: ignore[arg-type]
        return program
    except cl.Error as error:
        advice = _POCL_TOO_OLD if "unknown target CPU" in str(error) else ""
        raise BuildError(
            f"a program failed to build on {device.name.strip()}: {error}{advice}"
        ) from None


def binary_of(program: cl.Program, device: cl.Device) -> bytes:
    with device_errors("reading a program's binary"):
        return bytes(program.binaries[program.devices.index(device)])


def compile_to_binary(device: cl.Device, text: ProgramText) -> bytes:
    """For a runtime that has no OpenCL context of its own."""
    return text.edited(binary_of(build(_compiling_context(device), device, text), device))


@functools.cache
def _compiling_context(device: cl.Device) -> cl.Context:
    """It holds half a gigabyte of an NVIDIA GPU, so it is not made until something is compiled."""
    with device_errors("starting the OpenCL compiler"):
        return cl.Context([device])
