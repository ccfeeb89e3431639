"""Pooling and resampling: each element comes from a few neighbours in its own channel."""
