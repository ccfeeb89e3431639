"""The float64 reference for scaled dot-product attention."""

import math

import numpy as np

from .bounds import ULP, Bounds
from .formats import FORMATS, Array
from .problem import Problem


def attention(problem: Problem, data: dict[str, Array]) -> Bounds:
    """Allows for f32 sums, and for weights that are rounded to a 16-bit query's type."""
    query, key, value = (data[name].astype(np.float64) for name in ("query", "key", "value"))
    (_, heads, queries, size), (_, kv_heads, keys, _) = query.shape, key.shape
    form = FORMATS[problem.tensors["query"].dtype]
    rounding = 2.0**-form.fraction_bits if form.bits == 16 else 0
    last_seen = {"": keys, "top_left": 0, "bottom_right": keys - queries}[problem.alg]
    is_hidden = np.arange(keys) > np.arange(queries)[:, None] + last_seen
    mask = np.broadcast_to(data.get("mask", 0.0), (*query.shape[:3], keys))
    exact, error = np.empty((2, *problem.tensors["dst"].dims))
    for b, h in np.ndindex(query.shape[:2]):  # one head's scores at a time
        shared = b, h // (heads // kv_heads)
        q, k, v = query[b, h] / math.sqrt(size), key[shared].T, value[shared]
        scores = np.where(is_hidden, -np.inf, q @ k + mask[b, h].astype(np.float64))
        weights = np.exp(scores - scores.max(axis=1, initial=-np.inf, keepdims=True))
        weights = np.nan_to_num(weights / weights.sum(axis=1, keepdims=True))
        reach = (abs(q) @ abs(k)).max(axis=1, initial=0, keepdims=True)
        slip = ULP * (2 * reach * (4 + math.sqrt(size)) + 16 + math.sqrt(keys))
        exact[b, h], error[b, h] = weights @ v, weights @ abs(v) * (slip + rounding)
    return Bounds(exact - error, exact + error)
