"""DetectNet_v2 detection for photos and cameras."""

from gridsight.core.detections import Detections
from gridsight.core.errors import GridsightError
from gridsight.core.frame import Frame
from gridsight.engines.network import Network
from gridsight.media.video import open_video
from gridsight.pipeline.detector import Detector

__all__ = ["Detections", "Detector", "Frame", "GridsightError", "Network", "open_video"]
