"""The layers of the graph API."""

from .network.layer import Layer
from .network.movement import ChannelShuffle, Concatenate, Flatten, Pad, Permute, Reshape, Slice, Split, StridedSlice
from .network.pointwise import Activation, BatchNormalization, Elementwise, Softmax
from .network.spatial import (
    Convolution,
    Deconvolution,
    DepthwiseConvolution,
    FullyConnected,
    LocalResponseNormalization,
    Pooling,
    Resize,
)

__all__ = [
    "Activation",
    "BatchNormalization",
    "ChannelShuffle",
    "Concatenate",
    "Convolution",
    "Deconvolution",
    "DepthwiseConvolution",
    "Elementwise",
    "Flatten",
    "FullyConnected",
    "Layer",
    "LocalResponseNormalization",
    "Pad",
    "Permute",
    "Pooling",
    "Reshape",
    "Resize",
    "Slice",
    "Softmax",
    "Split",
    "StridedSlice",
]
