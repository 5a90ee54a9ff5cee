"""Finds objects in a photo with an SSD or a YOLO, and draws their boxes.

uv run examples/detect.py MODEL.tflite PHOTO.jpg BOXES.png --labels LABELS.txt
"""

import argparse
from pathlib import Path

import neonlite
from ai_edge_litert.interpreter import Interpreter
from host_log import hide_host_notices
from neonlite.media.boxes import detector_of, with_boxes
from neonlite.media.labels import read_labels
from neonlite.media.model_file import ModelFile
from neonlite.media.pictures import picture_input, read_picture


def detect(model: Path, photo: Path, result: Path, label_file: Path | None) -> None:
    interpreter = Interpreter(str(model), experimental_delegates=[neonlite.Delegate()], num_threads=4)
    with hide_host_notices():
        interpreter.allocate_tensors()
    inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()
    file = ModelFile(model)
    if not (detector := detector_of(file, inputs, outputs)):
        raise ValueError(f"{model} is not a known kind of SSD or YOLO")
    labels = read_labels(label_file, detector.classes) if label_file else file.labels(detector.classes)
    image = read_picture(photo)
    values, mapping, _ = picture_input(image, inputs[0], detector.pixels(file.metadata.input(0)))
    interpreter.set_tensor(inputs[0]["index"], values)
    interpreter.invoke()
    boxes = detector.boxes([interpreter.get_tensor(detail["index"]) for detail in outputs], mapping)
    for box in boxes:
        print(f"{labels.get(box.number, f'class {box.number}')} {box.score:.2f}")
    with_boxes(image, boxes, labels).save(result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "photo", "result", "--labels"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    try:
        detect(arguments.model, arguments.photo, arguments.result, arguments.labels)
    except (OSError, ValueError) as error:
        parser.exit(2, f"detect: {error}\n")


if __name__ == "__main__":
    main()
