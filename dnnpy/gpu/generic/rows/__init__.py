"""Kernels that normalize a row."""
