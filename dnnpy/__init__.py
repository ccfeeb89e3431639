"""oneDNN's primitive API for Python, on any OpenCL device."""

from . import blas as blas
from . import consumers as consumers
from . import post_ops as post_ops
from ._devices import devices as devices
from ._dtypes import DType as DType
from ._engine import Engine as Engine
from ._engine import Stream as Stream
from ._errors import DeviceError as DeviceError
from ._errors import Error as Error
from ._errors import InvalidArguments as InvalidArguments
from ._errors import Unimplemented as Unimplemented
from ._extents import RUNTIME as RUNTIME
from ._launch import Pending as Pending
from ._memory import Memory as Memory
from ._memory_desc import MemoryDesc as MemoryDesc
from ._verbose import set_verbose as set_verbose
from ._version import __version__ as __version__
from .attrs.attr import Attr as Attr
from .attrs.attr import Dropout as Dropout
from .attrs.quant import Quant as Quant
from .primitives.bound import BoundPrimitive as BoundPrimitive
from .primitives.concat import *  # noqa: F403
from .primitives.descriptor import Descriptor as Descriptor
from .primitives.descriptor import get_primitive_cache_capacity as get_primitive_cache_capacity
from .primitives.descriptor import set_primitive_cache_capacity as set_primitive_cache_capacity
from .primitives.fc import *  # noqa: F403
from .primitives.layers import *  # noqa: F403
from .primitives.matmul import MatmulDesc as MatmulDesc
from .primitives.one_shot import matmul as matmul
from .primitives.primitive import Primitive as Primitive
from .primitives.reorder import ReorderDesc as ReorderDesc
from .primitives.reorder import reorder as reorder
from .primitives.tuner import Tuned as Tuned
from .primitives.tuner import tune as tune
