"""DetectNet_v2 detection for photos and cameras."""

import importlib
import os
from typing import TYPE_CHECKING, Any

# Newer releases of ONNX Runtime report their use to Microsoft unless this is set before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = ["Detections", "Detector", "Frame", "GridsightError", "Network", "open_video"]

if TYPE_CHECKING:
    from gridsight.public import Detections, Detector, Frame, GridsightError, Network, open_video
else:

    def __getattr__(name: str) -> Any:
        """Imported at first use, so that the command line can prepare for signals before any large library loads."""
        if name not in __all__:
            raise AttributeError(f"module 'gridsight' has no attribute '{name}'")
        return getattr(importlib.import_module("gridsight.public"), name)
