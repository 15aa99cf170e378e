"""The names that `gridsight` itself offers."""

from gridsight.core.detections import Detections as Detections
from gridsight.core.errors import GridsightError as GridsightError
from gridsight.core.frame import Frame as Frame
from gridsight.engines.network import Network as Network
from gridsight.media.video import open_video as open_video
from gridsight.pipeline.detector import Detector as Detector
