"""A camera process writes frames into shared memory, and a network reads them there without a copy.

uv run examples/shared_frames.py
"""

import multiprocessing
from multiprocessing.shared_memory import SharedMemory

import neonlite
import numpy as np
from neonlite.layers import Pooling

HEIGHT, WIDTH, FRAMES, SLOTS = 120, 150, 6, 2
ROW_BYTES = 512  # Cameras pad their rows.
FRAME_BYTES = HEIGHT * ROW_BYTES


def create_frame_handle() -> neonlite.TensorHandle:
    strides = (FRAME_BYTES, ROW_BYTES, 3, 1)
    return neonlite.TensorHandle(
        (1, HEIGHT, WIDTH, 3), np.uint8, strides=strides, import_from=neonlite.Source.SHARED_MEMORY
    )


def produce_frames(memory: SharedMemory, free: multiprocessing.Queue, filled: multiprocessing.Queue) -> None:
    frame = create_frame_handle()
    for index in range(FRAMES):
        slot = free.get()
        frame.import_memory(memory, offset=slot * FRAME_BYTES)
        with frame as image:
            image[...] = (40 * index, 100, 255 - 40 * index)
        filled.put(slot)


def consume_frames(memory: SharedMemory, free: multiprocessing.Queue, filled: multiprocessing.Queue) -> None:
    frame, graph = create_frame_handle(), neonlite.Graph()
    graph << frame << Pooling("average") << neonlite.Output()
    network = graph.finalize()
    for index in range(FRAMES):
        slot = filled.get(timeout=60)
        frame.import_memory(memory, offset=slot * FRAME_BYTES)  # Swaps the address, and nothing else.
        network.run()
        print(f"frame {index}: mean colour {network.outputs[0].copy_to().ravel().tolist()}")
        free.put(slot)


def main() -> None:
    context = multiprocessing.get_context("spawn")
    memory, free, filled = SharedMemory(create=True, size=SLOTS * FRAME_BYTES), context.Queue(), context.Queue()
    for slot in range(SLOTS):
        free.put(slot)
    producer = context.Process(target=produce_frames, args=(memory, free, filled), daemon=True)
    producer.start()
    try:
        consume_frames(memory, free, filled)
        producer.join()
    finally:
        memory.unlink()


if __name__ == "__main__":
    main()
