"""`python -m gridsight.kernels.plugins sm_72 sm_87` compiles the layers into the package, ahead of their first use."""

import sys

from gridsight.core.errors import DeviceError
from gridsight.kernels.plugins import BUILT_IN_SOURCES
from gridsight.kernels.plugins.library import compile_library, find_headers, headers_version, precompiled_path

try:
    headers = find_headers()
    for arch in sys.argv[1:] or sys.exit(__doc__):
        target = precompiled_path(BUILT_IN_SOURCES, arch, headers_version(headers))
        compile_library(BUILT_IN_SOURCES, arch, headers, target)
        print(target)
except DeviceError as error:
    sys.exit(str(error))
