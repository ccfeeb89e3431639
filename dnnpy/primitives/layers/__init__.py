"""The primitives that stand between the gemms of a model, and a pool for their temporaries."""

from .elementwise import BinaryDesc, EltwiseBackwardDesc, EltwiseDesc
from .indexed import GatherDesc, ScatterDesc
from .pool import Pool
from .rope import RopeDesc
from .rows import RmsNormDesc, SoftmaxDesc

__all__ = [
    "BinaryDesc",
    "EltwiseBackwardDesc",
    "EltwiseDesc",
    "GatherDesc",
    "Pool",
    "RmsNormDesc",
    "RopeDesc",
    "ScatterDesc",
    "SoftmaxDesc",
]
