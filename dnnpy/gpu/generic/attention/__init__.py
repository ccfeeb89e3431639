"""Attention in OpenCL C 1.2."""
