"""Concat kernels for CPUs."""
