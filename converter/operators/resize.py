"""Image resizing."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...graph.ops.resize import ResizeCoordinates, resize_bilinear, resize_nearest
from ...graph.tensor import I64, DType, Tensor, require, require_shape, require_size
from ..registry import ALL_TYPES, REAL_TYPES, NodeContext, exclude_type, lowers, require_rank


def _register_resize(name: str, resize: Callable[..., Tensor], types: Sequence[DType]) -> None:
    @lowers(name, "align_corners:? half_pixel_centers:?", types)
    def lower(node: NodeContext, x: Tensor, size: Tensor) -> Tensor:
        coordinates = ResizeCoordinates(node.options.align_corners, node.options.half_pixel_centers)
        extents = node.get_sizes(size)
        if coordinates.align_corners and coordinates.half_pixel_centers:
            require(resize is resize_nearest, "align_corners and half_pixel_centers cannot both be set")
        require_rank(4, x)
        require(len(extents) == 2, f"'{size.name}' must hold 2 values, got {len(extents)}")
        require_shape(
            all(extent > 0 for extent in (*extents, *x.shape[1:3])),
            f"'{x.name}' of shape {list(x.shape)} cannot be resized to {list(extents)}",
        )
        require_size((x.shape[0], *extents, x.shape[3]))
        return resize(node.builder, x, extents, coordinates, x.encoding)


_register_resize("RESIZE_BILINEAR", resize_bilinear, REAL_TYPES)
_register_resize("RESIZE_NEAREST_NEIGHBOR", resize_nearest, exclude_type(ALL_TYPES, I64))
