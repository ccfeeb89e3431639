"""Concat kernels for any device."""
