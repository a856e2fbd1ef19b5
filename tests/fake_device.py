"""A simulated GPU for machines without one.

Tensors stay in CPU memory, but those moved to `DEVICE` are marked and report that device. Operations that
fail on a real device raise `AssertionError`: mixing device and host tensors, `.numpy()`, float64, and
operators without an MPS kernel. Synchronizations with the host are counted.
"""

import weakref
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from unittest import mock

import torch
import yaml
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from guidecap.compute import kernels

DEVICE = torch.device("mps")
PROPERTY_OVERRIDES = {Tensor.device: DEVICE, Tensor.is_cpu: False, Tensor.is_mps: True}
SYNC_OPERATORS = {
    "_local_scalar_dense",
    "item",
    "nonzero",
    "_unique2",
    "unique_dim",
    "masked_select",
    "equal",
}
INDEX_OPERATORS = {"index", "index_put", "index_put_", "_index_put_impl_"}  # these accept indices on the host


@cache
def list_unsupported_operators():
    """Return the operators without an MPS kernel, according to torch's native_functions.yaml."""
    text = files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml").read_text()
    entries = {entry["func"].partition("(")[0]: entry for entry in yaml.load(text, yaml.CSafeLoader)}

    def has_kernel(entry):
        dispatch_keys = " ".join(entry.get("dispatch", {})).replace(",", " ").split()
        if {"MPS", "CompositeExplicitAutograd", "CompositeImplicitAutograd"} & set(dispatch_keys):
            return True
        if delegate := entry.get("structured_delegate"):
            return has_kernel(entries[delegate])
        return not dispatch_keys or "CompositeExplicitAutogradNonFunctional" in dispatch_keys

    # torch itself selects operators with "cpu" in their name, because the tensors are in CPU memory.
    return {name for name, entry in entries.items() if not has_kernel(entry) and "cpu" not in name}


class FakeDevice:
    def __init__(self):
        self.storages = weakref.WeakSet()
        self.sync_count = 0
        self.is_executing = False  # inside a torch function on the device, whose new tensors are marked too

    def has_tensor(self, value):
        return isinstance(value, Tensor) and value.untyped_storage() in self.storages

    def mark_tensors(self, result):
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            assert tensor.dtype != torch.float64, "float64 on the device"
            self.storages.add(tensor.untyped_storage())
        return result


class _PlacementMode(TorchFunctionMode):
    """Simulates the device properties of tensors, and their creation on and transfer to the device."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        device = self.device
        kwargs = dict(kwargs or {})
        has_device_input = any(map(device.has_tensor, tree_leaves([args, kwargs])))
        if has_device_input and getattr(function, "__self__", None) in list(PROPERTY_OVERRIDES):
            return PROPERTY_OVERRIDES[function.__self__]
        if has_device_input and function in (Tensor.numpy, Tensor.__array__):
            raise AssertionError("numpy() of a tensor on the device")
        if function in (Tensor.to, Tensor.cpu):
            return self._move_tensor(function, *args, **kwargs)
        device.sync_count += has_device_input and function is Tensor.tolist
        creates_on_device = kwargs.get("device") in (DEVICE, "mps")
        if creates_on_device:
            kwargs["device"] = "cpu"
        device.is_executing = has_device_input or creates_on_device
        try:
            result = function(*args, **kwargs)
        finally:
            device.is_executing = False
        return device.mark_tensors(result) if creates_on_device else result

    def _move_tensor(self, function, tensor, *args, **kwargs):
        target_device = torch.device("cpu")
        dtype = None
        if function is Tensor.to:
            target_device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
            if args and self.device.has_tensor(args[0]):
                target_device = DEVICE
        is_on_device = self.device.has_tensor(tensor)
        if target_device is None or (target_device == DEVICE) == is_on_device:
            return tensor.to(dtype or tensor.dtype)
        copy = tensor.to(dtype or tensor.dtype, copy=True)
        self.device.storages.discard(copy.untyped_storage())
        self.device.sync_count += is_on_device
        return copy if is_on_device else self.device.mark_tensors(copy)


class _OperatorMode(TorchDispatchMode):
    """Validates each operator that runs on the device, and marks its outputs."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        device = self.device
        overload_name = operator.name().removeprefix("aten::")
        operator_name = overload_name.partition(".")[0]
        tensors = list(filter(torch.is_tensor, tree_leaves([args, kwargs])))
        if not (any(map(device.has_tensor, tensors)) or (device.is_executing and not tensors)):
            return operator(*args, **kwargs or {})
        indices = args[1] if operator_name in INDEX_OPERATORS else []
        has_host_input = any(
            tensor.dim() and not device.has_tensor(tensor) and not any(tensor is index for index in indices)
            for tensor in tensors
        )
        is_copy = operator_name == "copy_"
        assert is_copy or not has_host_input, f"{overload_name} mixes device and host tensors"
        assert overload_name not in list_unsupported_operators(), f"MPS has no {overload_name}"
        has_mask_index = any(index is not None and index.dtype == torch.bool for index in indices)
        device.sync_count += operator_name in SYNC_OPERATORS or has_mask_index
        result = operator(*args, **kwargs or {})
        return result if is_copy else device.mark_tensors(result)


@contextmanager
def use_fake_device():
    device = FakeDevice()
    # The backward pass runs outside `_PlacementMode`, where a recomputed layer would select oneDNN.
    with mock.patch.object(kernels, "ONEDNN", False), _PlacementMode(device), _OperatorMode(device):
        yield device
