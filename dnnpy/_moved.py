"""Old names of the modules whose classes users may have pickled. A pickle stores the name."""

import importlib
import sys

_NOW_IN_CORE = ("axes", "dtypes", "errors", "extents", "frozen_map", "memory_desc", "tags")


def register_old_names() -> None:
    for name in _NOW_IN_CORE:
        sys.modules[f"dnnpy._{name}"] = importlib.import_module(f"dnnpy._core.{name}")
