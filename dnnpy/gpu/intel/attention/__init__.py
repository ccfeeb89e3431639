"""Attention on the matrix engines."""
