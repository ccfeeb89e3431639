"""oneDNN's primitive API for Python, on any OpenCL device.

What `__all__` lists is public, as are the modules `dnnpy.checkpoints` and `dnnpy.torch`, which are
imported by name, and `dnnpy.bench.main`. All else is internal.
"""

from . import blas, consumers, post_ops
from ._devices import devices
from ._dtypes import DType
from ._engine import Engine, Stream
from ._errors import DeviceError, Error, InvalidArguments, Unimplemented
from ._extents import RUNTIME
from ._launch import Pending
from ._memory import Memory
from ._memory_desc import MemoryDesc
from ._verbose import set_verbose
from ._version import __version__
from .attrs.attr import Attr, Dropout
from .attrs.quant import Quant
from .primitives.bound import BoundPrimitive
from .primitives.concat import ConcatDesc, ConcatOrder
from .primitives.descriptor import (
    Descriptor,
    get_primitive_cache_capacity,
    set_primitive_cache_capacity,
)
from .primitives.fc import (
    FullyConnectedBackwardDataDesc,
    FullyConnectedBackwardWeightsDesc,
    FullyConnectedDesc,
)
from .primitives.layers import (
    BinaryDesc,
    EltwiseBackwardDesc,
    EltwiseDesc,
    GatherDesc,
    Pool,
    RmsNormDesc,
    RopeDesc,
    ScatterDesc,
    SoftmaxDesc,
)
from .primitives.matmul import MatmulDesc
from .primitives.one_shot import matmul
from .primitives.primitive import Primitive
from .primitives.reorder import ReorderDesc, reorder
from .primitives.tuner import Tuned, tune

__all__ = [
    "RUNTIME",
    "Attr",
    "BinaryDesc",
    "BoundPrimitive",
    "ConcatDesc",
    "ConcatOrder",
    "DType",
    "Descriptor",
    "DeviceError",
    "Dropout",
    "EltwiseBackwardDesc",
    "EltwiseDesc",
    "Engine",
    "Error",
    "FullyConnectedBackwardDataDesc",
    "FullyConnectedBackwardWeightsDesc",
    "FullyConnectedDesc",
    "GatherDesc",
    "InvalidArguments",
    "MatmulDesc",
    "Memory",
    "MemoryDesc",
    "Pending",
    "Pool",
    "Primitive",
    "Quant",
    "ReorderDesc",
    "RmsNormDesc",
    "RopeDesc",
    "ScatterDesc",
    "SoftmaxDesc",
    "Stream",
    "Tuned",
    "Unimplemented",
    "__version__",
    "blas",
    "consumers",
    "devices",
    "get_primitive_cache_capacity",
    "matmul",
    "post_ops",
    "reorder",
    "set_primitive_cache_capacity",
    "set_verbose",
    "tune",
]
