"""Which instructions a CPU device's kernels may use. OpenCL has no query for that."""

import ctypes
import functools
import os

import pyopencl as cl

_AVX2 = frozenset({"avx2"})
_AVX512 = frozenset({"avx512_vnni", "avx512_bf16"})
_AMX = frozenset({"amx_bf16", "amx_int8"})
_VENDORS = frozenset({"AuthenticAMD", "GenuineIntel"})

_NATIVE_PLATFORMS = ("Intel", "Portable Computing Language")
_TARGETS_BELOW_AVX2 = ("corei7-avx", "corei7")
_TARGETS_BELOW_AVX512 = ("core-avx2", *_TARGETS_BELOW_AVX2)
_FIRST_INTEL_RUNTIME = "2026.22"
"""The oldest release of Intel's CPU runtime that is known to compile more than AVX2 by hand."""

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


def vector_width(device: cl.Device) -> int:
    """Told to compile for a CPU without AVX-512, Intel's runtime still reports the host's width."""
    width: int = device.native_vector_width_float
    return min(width, 8) if _intel_target(device) in _TARGETS_BELOW_AVX512 else width


def features(device: cl.Device) -> frozenset[str]:
    if not (
        device.type & cl.device_type.CPU and device.platform.name.startswith(_NATIVE_PLATFORMS)
    ):
        return frozenset()
    allowed = _AVX2 | _AVX512 | _AMX if vector_width(device) >= 16 else _AVX2
    if "Intel" in device.platform.name:  # Its compiler aborts on an instruction that it lacks.
        target = _intel_target(device)
        if target or device.driver_version < _FIRST_INTEL_RUNTIME:
            allowed = frozenset() if target in _TARGETS_BELOW_AVX2 else _AVX2
    return _host_features() & (allowed | _VENDORS)


def _intel_target(device: cl.Device) -> str | None:
    is_intel_cpu = device.type & cl.device_type.CPU and "Intel" in device.platform.name
    return os.environ.get("CL_CONFIG_CPU_TARGET_ARCH") if is_intel_cpu else None


@functools.cache
def _host_features() -> frozenset[str]:
    """Linux lists only what it has enabled. AMX also needs its leave, or the process is killed."""
    try:
        with open("/proc/cpuinfo") as file:
            flags = frozenset(file.read(8192).split())
    except OSError:
        return frozenset()
    if flags & _AMX and ctypes.CDLL(None).syscall(_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA):
        return flags - _AMX
    return flags
