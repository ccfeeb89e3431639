"""What dispatch may know of a device. It is a plain value, so any GPU can be tested without it."""

import attrs

from .frozen_map import FrozenMap


@attrs.frozen(cache_hash=True, kw_only=True)
class DeviceFacts:
    name: str
    kind: str
    """"gpu", "cpu" or "other"."""
    platform: str = ""
    driver: str = ""
    compute_units: int = 1
    max_work_group: int = 256
    local_memory: int = 32768
    max_parameter_bytes: int = 1024
    """The most bytes that a kernel's arguments may take."""
    extensions: frozenset[str] = frozenset()
    vector_width: int = 1
    """Floats in a native vector register."""
    cpu_features: frozenset[str] = frozenset()
    """What the CPU, the system and the compiler all allow, in Linux's names, and its vendor."""
    exact_division: bool = False
    """Whether a build may ask for correctly rounded f32 division and square root."""
    nvidia_sm: int = 0
    """NVIDIA's compute capability, 90 for Hopper; 0 on every other device."""
    cuda_version: tuple[int, int] = (0, 0)
    """That of NVIDIA's driver, whose assembler makes the machine code."""
    dynamic_shared: int = 0
    """The shared memory that a launch may ask for. Only the CUDA runtime can."""
    least_subgroup: int = 0
    """The smallest sub-group that an Intel device offers, which is XMX's width; 0 on others."""
    tuning: FrozenMap[tuple[int, ...]] = attrs.field(factory=FrozenMap)
    """The tiles that the tuner found best on this device, by problem key."""

    @property
    def converts_fp8(self) -> bool:
        """Whether an NVIDIA instruction does. Ada's came with CUDA 12.1."""
        return self.nvidia_sm >= 90 or (self.nvidia_sm == 89 and self.cuda_version >= (12, 1))

    @property
    def has_f64(self) -> bool:
        return "cl_khr_fp64" in self.extensions
