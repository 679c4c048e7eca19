"""Importing this loads NIXL's libraries, whose protobuf crashes if conda-forge's PyTorch has loaded
its own before them."""

import ctypes
import sysconfig
from pathlib import Path

for library in Path(sysconfig.get_path("platlib")).glob("nixl_cu*/_bindings*.so"):
    ctypes.CDLL(library)
