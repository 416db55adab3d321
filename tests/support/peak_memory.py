"""Counts the bytes of tensors on any device, also fake ones, as `torch.cuda.max_memory_allocated` does."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class PeakMemory(TorchDispatchMode):
    """Notes each tensor that an operation makes on this type of device, for as long as it lives."""

    def __init__(self, device_type):
        super().__init__()
        self.now = self.peak = 0
        self._device_type = device_type
        self._alive = set()

    def add(self, tensor):
        storage = tensor.untyped_storage()
        if tensor.device.type == self._device_type and id(storage) not in self._alive:
            self._alive.add(id(storage))
            self.now += storage.nbytes()
            self.peak = max(self.peak, self.now)
            weakref.finalize(storage, self._remove, id(storage), storage.nbytes())

    def _remove(self, key, size):
        self._alive.remove(key)
        self.now -= size

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor):
                self.add(each)
        return result
