"""A stand-in for a GPU: it computes on the CPU, and refuses what CUDA would refuse.

That is an operation on tensors of two devices, or with the other device's generator. PyTorch
cannot unregister a device, so `installed` needs a process of its own.
"""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils import _pytree as pytree
from torch.utils import backend_registration
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from muskox import machine, rng

NAME = "standin"
aten = torch.ops.aten
_COPIES = {aten.copy_, aten._to_copy, aten._foreach_copy_}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
operations = Counter()  # those that have run on the stand-in
_generators = {}  # those made for the stand-in, by their address


class WrongDevice(BaseException):
    """Not an `Exception`, so that no fallback in the code under test can swallow it."""


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            values.stride(),
            values.storage_offset(),
            dtype=values.dtype,
            device=torch.device(NAME, 0),
        )
        tensor.on_cpu = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})

    def __repr__(self):
        return f"DeviceTensor({self.on_cpu})"

    def __deepcopy__(self, memo):
        copy = DeviceTensor(self.on_cpu.clone()).requires_grad_(self.requires_grad)
        copy._is_param = isinstance(self, torch.nn.Parameter)
        return copy

    def tolist(self):
        return self.on_cpu.tolist()

    @property
    def data(self):
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, tensor):
        torch.Tensor.data.__set__(self, tensor)
        self.on_cpu = tensor.on_cpu


def _is_on_device(value):
    return isinstance(value, DeviceTensor)


def _unwrap(value):
    return value.on_cpu if _is_on_device(value) else value


def _check_tensors(operation, args, inputs):
    """CUDA takes a CPU tensor as a number that is only read, as an index, or in a copy."""
    if operation.overloadpacket in _COPIES:
        return
    is_indexing = operation.overloadpacket in _INDEXING and _is_on_device(args[0])
    allowed = {id(index) for index in args[1]} if is_indexing else set()
    written = pytree.tree_leaves(args[0]) if operation._schema.is_mutable else []
    read = [each for each in inputs if each.ndim and id(each) not in allowed]
    if any(torch.is_tensor(each) and not _is_on_device(each) for each in written + read):
        raise WrongDevice(f"{operation} got tensors on two devices")


def _run(operation, args, kwargs):
    leaves, layout = pytree.tree_flatten((args, kwargs))
    inputs = [each for each in leaves if torch.is_tensor(each)]
    from_device = any(map(_is_on_device, inputs))
    to_device = kwargs["device"].type == NAME if kwargs.get("device") else from_device
    for each in leaves:
        if isinstance(each, torch.Generator) and (each._cdata in _generators) != to_device:
            raise WrongDevice(f"{operation} got the other device's generator")
    if not (from_device or to_device):
        return operation(*args, **kwargs)
    if from_device:
        _check_tensors(operation, args, inputs)
    operations[operation.overloadpacket] += 1
    cpu_args, cpu_kwargs = pytree.tree_unflatten(map(_unwrap, leaves), layout)
    if "device" in kwargs:
        cpu_kwargs["device"] = torch.device("cpu")
    result = operation(*cpu_args, **cpu_kwargs)
    given = {id(_unwrap(each)): each for each in inputs if operation._schema.is_mutable}

    def wrap(values):
        if id(values) in given:
            return _follow_shape(given[id(values)])
        return DeviceTensor(values) if to_device else values

    return pytree.tree_map_only(torch.Tensor, wrap, result)


def _follow_shape(tensor):
    """After an operation in place, which may have been `unsqueeze_` or the like."""
    values = _unwrap(tensor)
    if (tensor.shape, tensor.stride()) != (values.shape, values.stride()):
        with no_dispatch(), torch._C._PreserveDispatchKeyGuard():
            torch._C._set_meta_in_tls_dispatch_include(True)
            tensor.as_strided_(values.shape, values.stride(), values.storage_offset())
    return tensor


class _Factories(TorchDispatchMode):
    """Sees the operations that have no tensor of the device yet, such as `zeros` and `to`."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})


class _Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16]


def _allocate(size, stride, dtype=None, **_):
    return DeviceTensor(torch.empty_strided(size, stride, dtype=dtype))


def _copy(source, target, non_blocking=False):
    _unwrap(target).copy_(_unwrap(source))
    return target


def _for_device(make_generator):
    def make(*purpose, device=None):
        generator = make_generator(*purpose)
        if device is not None and device.type == NAME:
            _generators[generator._cdata] = generator
        return generator

    return make


@contextmanager
def installed():
    """Makes the stand-in the device that `auto` chooses. It is seen on this thread only."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
    device, choose = torch.device(NAME, 0), machine.device
    library = torch.library.Library("aten", "IMPL")  # `torch.tensor` goes past a dispatch mode
    library.impl("empty_strided", _allocate, "PrivateUse1")
    library.impl("_copy_from", _copy, "PrivateUse1")
    autocast = torch.library.Library("_", "IMPL")  # it may be switched on, and casts nothing
    autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    with (
        mock.patch.object(
            machine, "device", lambda name: device if name == "auto" else choose(name)
        ),
        mock.patch.object(rng, "generator", _for_device(rng.generator)),
        torch.autograd.set_multithreading_enabled(False),
        _Factories(),
    ):
        yield device
