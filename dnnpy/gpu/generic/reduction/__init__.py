"""Reductions along any axes, and the norms that are built on them."""
