"""A store that shows, and can change, what a rank exchanges through it."""

import torch.distributed as dist


class SpyStore(dist.Store):
    """Notes each call as (method, key), and passes values through `translate` both ways.

    `after_set` is called with each key that has been set.
    """

    def __init__(self, store, translate=lambda value: value, after_set=lambda key: None):
        super().__init__()
        self._store, self._translate, self._after_set = store, translate, after_set
        self.calls = []

    def set(self, key, value):
        self.calls.append(("set", key))
        self._store.set(key, self._translate(value))
        self._after_set(key)

    def append(self, key, value):
        self.calls.append(("append", key))
        self._store.append(key, self._translate(value))

    def add(self, key, amount):
        self.calls.append(("add", key))
        return self._store.add(key, amount)

    def get(self, key):
        self.calls.append(("get", key))
        return self._translate(self._store.get(key))

    def check(self, keys):
        self.calls += [("check", key) for key in keys]
        return self._store.check(keys)
