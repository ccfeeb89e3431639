"""Sums along an axis."""
