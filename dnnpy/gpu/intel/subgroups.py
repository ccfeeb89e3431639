"""What kernels that include subgroups.h ask of a device."""

from ..._codegen.kernel import require
from ..._core.device_facts import DeviceFacts

LANES = 16
"""The sub-group size; every Intel GPU and Intel's CPU runtime offer it."""

_EXTENSIONS = (
    "cl_intel_subgroups",
    "cl_intel_required_subgroup_size",
    "cl_intel_subgroups_short",
    "cl_intel_subgroups_char",
    "cl_khr_fp16",
)


def require_subgroups(facts: DeviceFacts) -> None:
    for extension in _EXTENSIONS:
        require(extension in facts.extensions, f"{facts.name} lacks {extension}")
