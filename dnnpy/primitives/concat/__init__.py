"""Concat, and the choice of its inputs' order."""

from .descriptor import ConcatDesc
from .order import ConcatOrder

__all__ = ["ConcatDesc", "ConcatOrder"]
