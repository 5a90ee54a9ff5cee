"""The entry points for object detection, as the examples import them: recognize a detector, decode and draw boxes."""

from .box_drawing import with_boxes
from .detector import Box, Detector
from .detector_recognition import describe_input, detector_of

__all__ = ["Box", "Detector", "describe_input", "detector_of", "with_boxes"]
