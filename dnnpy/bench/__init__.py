"""A driver in the manner of oneDNN's benchdnn. Only `main` is public."""

from .command import main

__all__ = ["main"]
