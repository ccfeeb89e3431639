"""oneDNN's primitive API for Python, on any OpenCL device."""

from . import post_ops
from ._devices import devices
from ._dtypes import DType
from ._engine import Engine, Stream
from ._errors import DeviceError, Error, InvalidArguments, Unimplemented
from ._extents import RUNTIME
from ._memory import Memory
from ._memory_desc import MemoryDesc
from ._verbose import set_verbose
from ._version import __version__
from .attrs.attr import Attr, Dropout
from .attrs.quant import Quant
from .primitives.concat import *  # noqa: F403
from .primitives.descriptor import (
    Descriptor,
    get_primitive_cache_capacity,
    set_primitive_cache_capacity,
)
from .primitives.fc import *  # noqa: F403
from .primitives.layers import *  # noqa: F403
from .primitives.matmul import MatmulDesc
from .primitives.primitive import BoundPrimitive, Primitive
from .primitives.reorder import ReorderDesc, reorder
