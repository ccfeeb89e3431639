"""The primitives that stand between the gemms of a model."""

from .elementwise import BinaryDesc, EltwiseBackwardDesc, EltwiseDesc

__all__ = ["BinaryDesc", "EltwiseBackwardDesc", "EltwiseDesc"]
