"""Where the CUDA toolkit's shared libraries are."""

from __future__ import annotations

import ctypes.util
import os
import sys
from pathlib import Path
from typing import Iterator


def find_cuda_library(name: str) -> Iterator[str]:
    """Candidates for `lib<name>.so`: the toolkit's, then those of NVIDIA's wheels, then the loader's."""
    pattern = f"lib{name}.so.*"
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda")
    yield from map(str, sorted(toolkit.glob(f"lib64/{pattern}"))[:1])
    for folder in sys.path:
        yield from map(str, sorted(Path(folder).glob(f"nvidia/*/lib/{pattern}")))
    yield from filter(None, [ctypes.util.find_library(name)])
