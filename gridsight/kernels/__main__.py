"""`python -m gridsight.kernels sm_72 sm_87` compiles the kernels into the package, ahead of their first use."""

import sys
from pathlib import Path

from gridsight.core.files import write_atomically
from gridsight.gpu.compiler import compile_kernel, precompiled_path

for arch in sys.argv[1:]:
    for source in sorted(Path(__file__).parent.glob("*.cu")):
        target = precompiled_path(source, arch)
        write_atomically(target, compile_kernel(source, arch), mode=0o644)
        print(target)
