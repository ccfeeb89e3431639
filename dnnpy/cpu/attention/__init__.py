"""Attention for CPU devices."""
