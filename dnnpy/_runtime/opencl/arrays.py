"""pyopencl's arrays."""

import sys
from typing import Any

from ..._core.errors import InvalidArguments, require_instance
from ..._core.memory_desc import MemoryDesc


def is_array(value: object) -> bool:
    module = sys.modules.get("pyopencl.array")
    return module is not None and isinstance(value, module.Array)


def describe_array(array: Any) -> MemoryDesc:
    import pyopencl.array  # Slow to import, and only needed here.

    require_instance("array", array, pyopencl.array.Array)
    size = array.dtype.itemsize
    if any(stride % size for stride in array.strides):
        raise InvalidArguments(f"array strides {array.strides} are not whole elements")
    desc = MemoryDesc(array.shape, array.dtype, strides=[s // size for s in array.strides])
    if desc.dtype.bits == 4:
        raise InvalidArguments(f"an array of {array.dtype} is not packed: use from_buffer")
    return desc
