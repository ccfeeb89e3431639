"""Checks a kernel against the reference, on a kind of device where it has never been run."""
