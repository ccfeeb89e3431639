"""oneDNN's primitive API for Python, on any OpenCL device.

What `__all__` lists is public, as are the modules `dnnpy.checkpoints` and `dnnpy.torch`, which are
imported by name, and `dnnpy.bench.main`. All else is internal.
"""

from . import _moved, consumers, post_ops
from ._core.dtypes import DType
from ._core.errors import (
    DeviceError,
    Error,
    InvalidArguments,
    KernelCheckWarning,
    PerformanceWarning,
    Unimplemented,
)
from ._core.extents import RUNTIME
from ._core.memory_desc import MemoryDesc
from ._core.version import __version__
from ._runtime.engine import Engine
from ._runtime.interface import Pending
from ._runtime.memory import Memory
from ._runtime.opencl.devices import devices
from ._runtime.pool import MemoryPool, Pool
from ._runtime.stream import BoundPrimitive, Recording, Stream
from ._runtime.verbose import set_verbose
from .attrs.attr import Attr, Dropout
from .attrs.quant import Quant
from .primitives.attention import AttentionDesc
from .primitives.base.address_call import AddressCall
from .primitives.base.descriptor import (
    Descriptor,
    get_primitive_cache_capacity,
    set_primitive_cache_capacity,
)
from .primitives.base.primitive import Primitive
from .primitives.cache_write import CacheWriteDesc
from .primitives.concat import ConcatDesc, ConcatOrder
from .primitives.convolution import ConvolutionDesc, DeconvolutionDesc
from .primitives.elementwise import BinaryDesc, EltwiseBackwardDesc, EltwiseDesc
from .primitives.experts import CombineExpertsDesc, SortByExpertDesc
from .primitives.fc import (
    FullyConnectedBackwardDataDesc,
    FullyConnectedBackwardWeightsDesc,
    FullyConnectedDesc,
)
from .primitives.grouped_matmul import GroupedMatmulDesc
from .primitives.indexed import GatherDesc, ScatterDesc
from .primitives.matmul import MatmulDesc
from .primitives.norms import GroupNormDesc, LayerNormDesc, RmsNormDesc
from .primitives.one_shot import matmul
from .primitives.reduction import ReductionDesc
from .primitives.reorder import ReorderDesc, reorder
from .primitives.rope import RopeDesc
from .primitives.softmax import SoftmaxDesc
from .primitives.spatial import PoolingDesc, ResamplingDesc
from .primitives.top_k import TopKDesc
from .primitives.tuner import Tuned, tune

# Last, since it is written on the names above.
from . import blas  # isort: skip

__all__ = [
    "RUNTIME",
    "AddressCall",
    "AttentionDesc",
    "Attr",
    "BinaryDesc",
    "BoundPrimitive",
    "CacheWriteDesc",
    "CombineExpertsDesc",
    "ConcatDesc",
    "ConcatOrder",
    "ConvolutionDesc",
    "DType",
    "DeconvolutionDesc",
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
    "GroupNormDesc",
    "GroupedMatmulDesc",
    "InvalidArguments",
    "KernelCheckWarning",
    "LayerNormDesc",
    "MatmulDesc",
    "Memory",
    "MemoryDesc",
    "MemoryPool",
    "Pending",
    "PerformanceWarning",
    "Pool",
    "PoolingDesc",
    "Primitive",
    "Quant",
    "Recording",
    "ReductionDesc",
    "ReorderDesc",
    "ResamplingDesc",
    "RmsNormDesc",
    "RopeDesc",
    "ScatterDesc",
    "SoftmaxDesc",
    "SortByExpertDesc",
    "Stream",
    "TopKDesc",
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

_moved.register_old_names()
