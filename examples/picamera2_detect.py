"""Finds objects in a Raspberry Pi camera's frames with an SSD or a YOLO, reading each where the camera has left it.

python examples/picamera2_detect.py MODEL.tflite --labels LABELS.txt --frames 100
"""

import argparse
from pathlib import Path

import neonlite
from ai_edge_litert.interpreter import Interpreter
from host_log import hide_host_notices
from neonlite.media.boxes import detector_of
from neonlite.media.labels import read_labels
from neonlite.media.model_file import ModelFile
from picamera2 import MappedArray, Picamera2


def detect_objects(model: Path, label_file: Path | None, frame_count: int) -> None:
    interpreter = Interpreter(str(model), experimental_delegates=[neonlite.Delegate()], num_threads=4)
    with hide_host_notices():
        interpreter.allocate_tensors()
    outputs, file = interpreter.get_output_details(), ModelFile(model)
    if not (detector := detector_of(file, interpreter.get_input_details(), outputs)):
        raise ValueError(f"{model} is not a known kind of SSD or YOLO")
    labels = read_labels(label_file, detector.classes) if label_file else file.labels(detector.classes)
    with Picamera2() as camera:
        # YUV420 is the fewest bytes to fetch. A preview has JPEG's colours, where a video of this size has BT.709's.
        camera.configure(camera.create_preview_configuration({"size": (1280, 720), "format": "YUV420"}))
        stream = camera.camera_configuration()["main"]
        feed = neonlite.FrameInput(interpreter, format=stream["format"], size=stream["size"], colour_space="jpeg")
        camera.start()
        for index in range(frame_count):
            # MappedArray synchronizes the dma-buf. The camera has it back before the model starts.
            with camera.captured_request() as request, MappedArray(request, "main", write=False) as mapped:
                mapping = feed.set(mapped.array)
            interpreter.invoke()
            for box in detector.boxes([interpreter.get_tensor(detail["index"]) for detail in outputs], mapping):
                name = labels.get(box.number, f"class {box.number}")
                print(f"frame {index}: {name} {box.score:.2f} at {[*map(round, box.corners)]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--labels", type=Path)
    parser.add_argument("--frames", type=int, default=100)
    arguments = parser.parse_args()
    try:
        detect_objects(arguments.model, arguments.labels, arguments.frames)
    except (OSError, ValueError) as error:
        parser.exit(2, f"picamera2_detect: {error}\n")


if __name__ == "__main__":
    main()
