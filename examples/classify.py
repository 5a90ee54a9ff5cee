"""Classifies a photo with an image model.

    uv run examples/classify.py MODEL.tflite PHOTO.jpg --labels LABELS.txt

The photo is preprocessed as by `neonlite run`: as the model's metadata says, or else as MobileNets expect.
"""

import argparse
from pathlib import Path

import neonlite
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from host_log import hide_host_notices
from neonlite.media.labels import read_labels
from neonlite.media.model_file import ModelFile
from neonlite.media.pictures import picture_input, read_picture
from neonlite.media.tensors import real


def classify(model: Path, photo: Path, label_file: Path | None) -> None:
    interpreter = Interpreter(str(model), experimental_delegates=[neonlite.Delegate()], num_threads=4)
    with hide_host_notices():
        interpreter.allocate_tensors()
    [input_detail] = interpreter.get_input_details()
    output_detail = interpreter.get_output_details()[0]
    file = ModelFile(model)
    image = picture_input(read_picture(photo), input_detail, file.metadata.input(0))
    interpreter.set_tensor(input_detail["index"], image.values)
    interpreter.invoke()
    scores = real(interpreter.get_tensor(output_detail["index"]), output_detail).ravel()
    labels = read_labels(label_file, len(scores)) if label_file else file.labels(len(scores), output=0)
    for index in np.argsort(-scores, kind="stable")[:3]:
        print(f"{scores[index]:.3f}  {labels.get(index, f'class {index}')}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "photo", "--labels"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    try:
        classify(arguments.model, arguments.photo, arguments.labels)
    except (OSError, ValueError) as error:
        parser.exit(2, f"classify: {error}\n")


if __name__ == "__main__":
    main()
