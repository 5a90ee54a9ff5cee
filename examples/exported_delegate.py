"""Times a model with its exported library and without, on a board that has only tflite-runtime.

neonlite export model.tflite --target pi4-32 -o model.so      (anywhere)
python exported_delegate.py model.tflite model.so             (on the board, with host_log.py beside it)
"""

import argparse
import os
import timeit
from pathlib import Path

import numpy as np
from host_log import hide_host_notices
from tflite_runtime.interpreter import Interpreter, load_delegate

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model")
parser.add_argument("library", type=Path)
arguments = parser.parse_args()

# A name with no directory would be looked for among the system's libraries.
exported = load_delegate(str(arguments.library.resolve()))

for name, delegates in (("stock", []), ("NeonLite", [exported])):
    interpreter = Interpreter(arguments.model, experimental_delegates=delegates, num_threads=os.cpu_count())
    with hide_host_notices():
        interpreter.allocate_tensors()
    for detail in interpreter.get_input_details():
        interpreter.set_tensor(detail["index"], np.ones(detail["shape"], detail["dtype"]))
    interpreter.invoke()
    first = interpreter.get_tensor(interpreter.get_output_details()[0]["index"]).ravel()
    seconds = min(timeit.repeat(interpreter.invoke, number=1, repeat=10))
    print(f"{name}: {seconds * 1000:.2f} ms; the largest output is number {first.argmax()}")
