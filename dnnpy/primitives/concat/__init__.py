"""Concat, and the choice of its inputs' order."""

from .descriptor import ConcatDesc

__all__ = ["ConcatDesc"]
