"""A stand-in for CUDA on a machine without it. It computes on the CPU, but keeps track of where each tensor would be.

Like a real device, it refuses to mix its tensors with the host's, or to show one to NumPy. It says nothing of speed,
or of what CUDA's own kernels do.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

GPU = torch.device("cuda")
MAY_MIX = {"copy_", "__getitem__", "__setitem__", "_has_compatible_shallow_copy_type", "__set__", "view_as"}
TAKE_HOST_LENGTHS = {"_pack_padded_sequence", "_pad_packed_sequence", "lstm", "gru", "rnn_tanh"}


def on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "on_gpu", False)


def tensors_in(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def is_gpu(argument):
    return isinstance(argument, str | torch.device) and str(argument).startswith("cuda")


class PretendGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.uploads = []
        """The shape of each tensor that was copied to the device."""
        self.broken = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        tensors = tensors_in((args, kwargs))
        there = [tensor for tensor in tensors if on_gpu(tensor)]
        if name == "__get__":
            attribute = function.__self__.__name__
            return {"device": GPU, "is_cpu": False}.get(attribute, function(*args)) if there else function(*args)
        if name in ("_parse_to", "device"):
            return function(*args, **kwargs)
        if name in ("numpy", "__array__") and there and not kwargs.get("force"):
            raise TypeError("can't convert cuda tensor to numpy")

        asked = any(map(is_gpu, (*args, *kwargs.values())))
        if self.broken and (there or asked):
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        args = ["cpu" if is_gpu(argument) else argument for argument in args]
        kwargs = {key: "cpu" if is_gpu(argument) else argument for key, argument in kwargs.items()}
        if name in ("to", "cpu"):
            return self._move(function(*args, **kwargs), args, asked)

        here = [tensor for tensor in tensors if not on_gpu(tensor) and tensor.ndim]
        if there and here and name not in MAY_MIX | TAKE_HOST_LENGTHS:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        result = function(*args, **kwargs)
        if asked or (there and on_gpu(tensors[0])) or (there and name not in MAY_MIX):
            for tensor in tensors_in(result):
                tensor.untyped_storage().on_gpu = name not in TAKE_HOST_LENGTHS or tensor.is_floating_point()
        return result

    def _move(self, moved, args, asked):
        source, others = args[0], args[1:]
        like = tensors_in(others)
        only_type = others and not like and not any(isinstance(other, str | torch.device) for other in others)
        wanted = on_gpu(source) if only_type else asked or any(map(on_gpu, like))
        if wanted != on_gpu(source):
            moved = moved.clone()
            self.uploads += [tuple(moved.shape)] * wanted
        moved.untyped_storage().on_gpu = wanted
        return moved
