"""Pins the `neonlite.media` names that the released examples use, since users have copied those programs."""

import inspect

from neonlite.media.boxes import Box, Detector, detector_of, with_boxes
from neonlite.media.labels import read_labels
from neonlite.media.metadata import Metadata
from neonlite.media.model_file import ModelFile
from neonlite.media.pictures import ImageInput, picture_input, read_picture
from neonlite.media.tensors import real


def test_functions_accept_the_arguments_of_the_released_examples():
    positional_counts = {
        detector_of: 3,
        with_boxes: 3,
        read_labels: 2,
        picture_input: 3,
        read_picture: 1,
        real: 2,
        Detector.pixels: 2,
        Detector.boxes: 3,
        Metadata.input: 2,
    }
    for function, count in positional_counts.items():
        inspect.signature(function).bind(*[None] * count)
    inspect.signature(ModelFile.labels).bind(None, None, output=0)


def test_records_keep_the_fields_of_the_released_examples():
    assert ImageInput._fields == ("values", "mapping", "description")
    assert {"corners", "score", "number"} <= set(Box._fields)
    assert "classes" in Detector._fields
