"""Builds a pretrained MobileNet v2 with the graph API, and names what a photo shows.

    uv run examples/mobilenet_graph.py PHOTO.jpg

Downloads timm/mobilenetv2_100.ra_in1k (14 MB, Apache-2.0) from huggingface.co. Needs Pillow, safetensors and
huggingface-hub. Without --labels it prints ImageNet class numbers.
"""

import argparse
from pathlib import Path

import neonlite
import numpy as np
from huggingface_hub import hf_hub_download
from neonlite.layers import (
    Activation,
    BatchNormalization,
    Convolution,
    DepthwiseConvolution,
    Elementwise,
    Flatten,
    FullyConnected,
    Pooling,
    Softmax,
)
from PIL import Image, ImageOps
from safetensors.numpy import load_file

REPEATS_AND_STRIDES = [(1, 1), (2, 2), (3, 2), (4, 2), (3, 1), (3, 2), (1, 1)]
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def build_mobilenet_v2(weights: dict[str, np.ndarray]) -> neonlite.Graph:
    def add_normalized(stream, convolution, name, activated=True):
        statistics = (weights[f"{name}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        stream << convolution << BatchNormalization(*statistics)
        return stream << Activation("bounded_relu", a=6) if activated else stream

    def create_convolution(name, **settings):
        return Convolution(weights[f"{name}.weight"].transpose(0, 2, 3, 1), **settings)

    graph = neonlite.Graph()
    graph << neonlite.TensorHandle((1, 224, 224, 3))
    add_normalized(graph, create_convolution("conv_stem", stride=2, padding=1), "bn1")
    for stage, (repeats, stride) in enumerate(REPEATS_AND_STRIDES):
        for repeat in range(repeats):
            block, branch = f"blocks.{stage}.{repeat}", graph.branch()
            norms = (f"{block}.bn{number}" for number in (1, 2, 3))
            if stage:
                add_normalized(branch, create_convolution(f"{block}.conv_pw"), next(norms))
            depthwise_weights = weights[f"{block}.conv_dw.weight"][:, 0]
            add_normalized(
                branch, DepthwiseConvolution(depthwise_weights, stride=1 if repeat else stride, padding=1), next(norms)
            )
            add_normalized(
                branch,
                create_convolution(f"{block}.conv_pwl" if stage else f"{block}.conv_pw"),
                next(norms),
                activated=False,
            )
            if repeat:
                graph << [graph, branch] << Elementwise("add")
            else:
                graph << branch
    add_normalized(graph, create_convolution("conv_head"), "bn2")
    graph << Pooling("average") << Flatten() << FullyConnected(weights["classifier.weight"], weights["classifier.bias"])
    graph << Softmax() << neonlite.Output()
    return graph


def download_weights() -> dict[str, np.ndarray]:
    return load_file(hf_hub_download("timm/mobilenetv2_100.ra_in1k", "model.safetensors"))


def preprocess_image(photo: Path) -> np.ndarray:
    image = ImageOps.exif_transpose(Image.open(photo)).convert("RGB")
    centre = ImageOps.fit(image, (256, 256), Image.Resampling.BICUBIC).crop((16, 16, 240, 240))
    return (np.asarray(centre, np.float32)[None] / 255 - MEAN) / DEVIATION


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photo", type=Path)
    parser.add_argument("--labels", type=Path, help="ImageNet's names, one on each line, with or without 'background'")
    arguments = parser.parse_args()
    try:
        names = arguments.labels.read_text("utf-8-sig").strip().splitlines()[-1000:] if arguments.labels else []
        image = preprocess_image(arguments.photo)
    except (OSError, ValueError) as error:
        parser.exit(2, f"mobilenet_graph: {error}\n")
    [[scores]] = build_mobilenet_v2(download_weights()).finalize()(image)
    for index in np.argsort(-scores)[:3]:
        print(f"{scores[index]:.3f}  {dict(enumerate(names)).get(index, f'class {index}')}")


if __name__ == "__main__":
    main()
