"""Concat on block reads and writes."""
