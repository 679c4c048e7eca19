"""Makes vLLM choose backends and KV cache specs as on an H100, though no kernel can run.

Import it before the rest of vLLM. The compiled libraries that a CUDA installation has are replaced
by stand-ins that accept any call, which is enough to construct a model on the meta device.
"""

import contextlib
import importlib.abc
import importlib.machinery
import sys
import types
from unittest import mock

import simulated_platform
import torch
from vllm.platforms.interface import DeviceCapability

_MISSING = (
    "cuda",
    "cutlass",
    "deep_gemm",
    "flashinfer",
    "flashinfer_cubin",
    "quack",
    "tilelang",
    "torchaudio",
    "torchvision",
    "triton",
    "vllm._C_stable_libtorch",
    "vllm._deepselect_C",
    "vllm._flashkda_C",
    "vllm._flashmla_C",
    "vllm._flashmla_extension_C",
    "vllm._moe_C_stable_libtorch",
    "vllm.third_party.deep_gemm",
    "vllm.vllm_flash_attn._vllm_fa2_C",
    "vllm.vllm_flash_attn._vllm_fa3_C",
)
_CAPABILITY = DeviceCapability(9, 0)
_MEMORY_BYTES = 80 << 30


class _StandIn(mock.MagicMock):
    def __mro_entries__(self, bases):
        return (type("StandIn", (), {}),)

    def __instancecheck__(self, instance):
        return False


class _StandInModule(types.ModuleType):
    __version__ = "99.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, _StandIn(name=name))
        return getattr(self, name)


class _StandInFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path=None, target=None):
        if any(name == each or name.startswith(f"{each}.") for each in _MISSING):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _StandInModule(spec.name)

    def exec_module(self, module):
        pass


def _pretend():
    # These look for the real libraries once, and must not find the stand-ins.
    import torch._inductor.compile_fx
    import torch._inductor.lowering
    import transformers.image_utils  # noqa: F401
    import vllm.platforms
    import vllm.triton_utils
    import xgrammar  # noqa: F401

    sys.meta_path.insert(0, _StandInFinder())
    # vLLM has placeholders for Triton, which lack what only its CUDA code uses.
    for placeholder in (vllm.triton_utils.triton, vllm.triton_utils.tl):
        type(placeholder).__getattr__ = _StandInModule.__getattr__
    vllm.triton_utils.triton.Config = lambda kwargs, num_warps=4, num_stages=3, **more: (
        types.SimpleNamespace(kwargs=kwargs, num_warps=num_warps, num_stages=num_stages, **more)
    )
    vllm.triton_utils.aggregate = lambda cls: cls
    vllm.triton_utils.triton.next_power_of_2 = lambda n: 1 << (n - 1).bit_length()
    vllm.triton_utils.HAS_TRITON = vllm.triton_utils.importing.HAS_TRITON = True

    from vllm.platforms.cuda import CudaPlatformBase

    class PretendedPlatform(CudaPlatformBase):
        get_device_capability = classmethod(lambda *_, **__: _CAPABILITY)
        get_device_name = classmethod(lambda *_, **__: "NVIDIA H100")
        get_device_total_memory = classmethod(lambda *_, **__: _MEMORY_BYTES)
        is_fully_connected = classmethod(lambda *_: True)
        is_pin_memory_available = classmethod(lambda _: False)
        device_count = classmethod(lambda _: 8)

    vllm.platforms.current_platform.__class__ = PretendedPlatform

    properties = types.SimpleNamespace(
        name="NVIDIA H100",
        major=_CAPABILITY.major,
        minor=_CAPABILITY.minor,
        total_memory=_MEMORY_BYTES,
        multi_processor_count=132,
        is_integrated=False,
    )
    torch.cuda.get_device_properties = lambda *_, **__: properties
    torch.cuda.get_device_capability = lambda *_, **__: tuple(_CAPABILITY)
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: 0
    torch.cuda.current_stream = torch.accelerator.current_stream = _StandIn()
    torch.cuda.Stream = torch.Stream = torch.cuda.Event = torch.Event = type(
        "Queue", (_StandIn,), {"__init__": lambda self, *_, **kw: _StandIn.__init__(self)}
    )
    torch.accelerator.device_index = torch.cuda.device = contextlib.nullcontext
    torch.accelerator.synchronize = torch.cuda.synchronize = _StandIn()
    torch.accelerator.empty_cache = _StandIn()
    _stand_in_for_operators()

    import vllm.utils.flashinfer
    import vllm.v1.attention.ops.shardq

    vllm.utils.flashinfer.has_flashinfer_sm90_nope_mla = lambda: True
    vllm.v1.attention.ops.shardq.allocate_shardq_buffers = _StandIn()  # Memory that GPUs share.


def _stand_in_for_operators():
    """Models ask vLLM's compiled operators what the GPU supports, and an H100 has most things."""
    namespace = type(torch.ops._C)
    real, real_register_fake = namespace.__getattr__, torch.library.register_fake

    def get_operator(self, name):
        try:
            return real(self, name)
        except AttributeError:
            if name.startswith("_") or not self.name.endswith("_C"):
                raise
            operator = _StandIn(name=name, return_value=int("fp4" not in name))
            setattr(self, name, operator)
            return operator

    def register_fake(name, *args, **kwargs):
        """vLLM describes to PyTorch each operator that seems to exist."""
        if isinstance(name, str) and "_C::" in name:
            return lambda function: function
        return real_register_fake(name, *args, **kwargs)

    namespace.__getattr__, torch.library.register_fake = get_operator, register_fake


class WithoutMemory(torch.overrides.TorchFunctionMode):
    """Puts on the meta device what a model's constructor asks to have on a GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = {
            name: "meta" if name == "device" and _is_gpu(value) else value
            for name, value in (kwargs or {}).items()
            if name != "pin_memory"
        }
        if function is torch.Tensor.to:
            args = ["meta" if _is_gpu(each) else each for each in args]
        return args[0] if function is torch.Tensor.cuda else function(*args, **kwargs)


def _is_gpu(device):
    return isinstance(device, int) or (
        isinstance(device, str | torch.device) and str(device).startswith("cuda")
    )


assert simulated_platform.VERSION >= (0, 36), "the survey needs vLLM 0.36"
_pretend()
