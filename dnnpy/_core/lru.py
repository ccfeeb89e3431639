"""A thread-safe least-recently-used cache whose capacity can change."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

V = TypeVar("V")


class LruCache(Generic[V]):
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._entries: OrderedDict[Hashable, tuple[Hashable, V]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> V | None:
        with self._lock:
            entry = self._entries.get(key)
            if entry is None:
                return None
            self._entries.move_to_end(entry[0])  # The stored key is found without a comparison.
            return entry[1]

    def put(self, key: Hashable, value: V) -> V:
        with self._lock:
            self._entries[key] = key, value
        self.resize(self.capacity)
        return value

    def resize(self, capacity: int) -> None:
        with self._lock:
            self.capacity = capacity
            while len(self._entries) > capacity:
                self._entries.popitem(last=False)
