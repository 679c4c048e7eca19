"""Makes vLLM plan and lay out its KV cache as on a GPU, in host memory and with no kernels.

Import it before the rest of vLLM. It lasts for the process, so no real engine can run beside it.
"""

import vllm
import vllm.platforms
from vllm.platforms.interface import Platform, PlatformEnum

VERSION = tuple(int(part) for part in vllm.__version__.split(".")[:2])


class SimulatedPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key = "CPU"

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def support_hybrid_kv_cache(cls):
        return True

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def get_device_name(cls, device_id=0):
        return "simulated"

    @classmethod
    def get_attn_backend_cls(cls, *args, **kwargs):
        return "simulated_layers.FlashBackend"


# On a machine with a GPU, vLLM would choose its CUDA platform first, which imports the kernels.
del vllm.platforms.builtin_platform_plugins["cuda"]
# In place: modules of vLLM hold the instance by now.
vllm.platforms.current_platform.__class__ = SimulatedPlatform
