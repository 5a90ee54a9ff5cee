"""The choices that depend on the exact loops of a launch: vector lengths, the division into items, and register use.

Those loops exist only once a group is sliced into bands and its copies are known, so lowering asks for these choices.
None of them changes a result's bits, and none is part of a method's text.
"""

from __future__ import annotations

import math
from itertools import product

from ....graph.formula import Formula, Instruction
from ....graph.layers import ColumnFourier, Depthwise, RealFourier, TopK
from ....graph.sizes import get_size_bounds, get_size_estimate, is_symbolic
from ....graph.tensor import F16, F32, ceil_div, round_up
from ....kernels.cpu.axes import Axis, make_axis, tile_axis
from ....kernels.cpu.convolution import ConvolutionNest, GemmMethod
from ....kernels.cpu.copies import CopyNest, TransposeMethod
from ....kernels.cpu.cumulative_sum import CumulativeSumMethod
from ....kernels.cpu.depthwise import DepthwiseMethod, DepthwiseTile, get_weight_planes, make_window_axes
from ....kernels.cpu.elementwise import MapMethod, MapNest
from ....kernels.cpu.fourier import FourierMethod
from ....kernels.cpu.gemm import MAX_UNWIDENED_TILES
from ....kernels.cpu.reduction import ReductionMethod
from ....kernels.cpu.tile_epilogue import EpilogueMethod
from ....kernels.cpu.vector_emitter import find_varying_instructions, list_likely_instructions
from ....kernels.targets.cpu import LINE_BYTES
from ....kernels.targets.portable import InstructionSet
from .costs import can_hold_weights

MIN_DEFERRED_EPILOGUE_LENGTH = 24
"""The constants of an epilogue with this many instructions no longer fit in registers beside the accumulators."""
EPILOGUE_VECTORS = 4
"""The bytes of this many vectors fill a register, and their dependency chains fill the pipelines."""
LOOKUP_REGISTERS = 4
"""A table lookup is one long dependency chain, and this many of them fill the pipelines."""
MIN_PARALLEL_ROWS = 12
"""A convolution with fewer rows for the threads makes each tile of positions an item."""
MIN_PARALLEL_ITEMS = 16
"""This many items of elementwise work balance the threads."""
TERMS_PER_ITEM = 512
"""The size of an item of elementwise work, if the threads have only one long axis to divide."""
COPIED_ELEMENTS_PER_ITEM = 16384
MIN_TILES_PER_CALL = 8
"""If a symbolic row is estimated to have fewer tiles, one call of the kernel iterates over the rows instead."""
MAX_TRANSPOSE_TILE = 16
COMPARISONS_PER_HEAP_ENTRY = 32
"""The number of vector comparisons of keys that take as long as one push to a heap and one pop."""
FOURIER_RADIX = 4
MAX_FOURIER_TILE_ELEMENTS = 2**17
"""The limit on the columns that are transformed together, which need 16 bytes of scratch memory for each element."""


def choose_epilogue_method(epilogue: Formula) -> EpilogueMethod:
    has_float16_sums = any(instruction.op == "result" and instruction.dtype == F16 for instruction in epilogue)
    is_widened = has_float16_sums and any(instruction.dtype == F32 for instruction in epilogue)
    vector_count = EPILOGUE_VECTORS // 2 if is_widened else EPILOGUE_VECTORS  # A widened vector takes two registers.
    is_deferred = len(epilogue) >= MIN_DEFERRED_EPILOGUE_LENGTH
    return EpilogueMethod(is_deferred, vector_count, LOOKUP_REGISTERS)


def fit_gemm_method(method: GemmMethod, nest: ConvolutionNest) -> GemmMethod:
    """Return `method` with its division into items, and its widening of weights, fitted to the rows of `nest`."""
    if is_symbolic(nest.row.extent) or not nest.rows:
        splits_rows = True
    else:
        has_few_rows = get_size_bounds(nest.row_count)[0] < MIN_PARALLEL_ROWS
        splits_rows = has_few_rows and nest.row.extent >= 4 * MIN_PARALLEL_ROWS
    if method.min_widened_positions:  # All the rows share the widened weights.
        min_positions = MAX_UNWIDENED_TILES * method.tile_positions // get_size_estimate(nest.row_count) + 1
        method = method._replace(min_widened_positions=min_positions)
    return method._replace(splits_rows=splits_rows)


def fit_depthwise_method(method: DepthwiseMethod, layer: Depthwise) -> DepthwiseMethod:
    """Return `method` with the whole and partial tiles of `layer` whose weights fit in registers."""
    micro_kernel, tile = method.micro_kernel, method.tile
    _, height, width, channel_count = layer.output.shape
    plane_count = len(get_weight_planes(method, layer.weights))
    tile_channels = _list_tile_sizes(channel_count, tile.vector_count * micro_kernel.lanes)
    vector_counts = sorted({ceil_div(count, micro_kernel.lanes) for count in tile_channels})
    resident_tiles = []
    for rows, columns in product(_list_tile_sizes(height, tile.row_count), _list_tile_sizes(width, tile.column_count)):
        vertical, horizontal = make_window_axes(layer, rows, columns)
        for vector_count in vector_counts:
            if can_hold_weights(micro_kernel, vertical, horizontal, vector_count, plane_count):
                resident_tiles.append(DepthwiseTile(rows, columns, vector_count))
    return method._replace(resident_tiles=tuple(resident_tiles), channel_splits=_choose_channel_splits(method, layer))


def _choose_channel_splits(method: DepthwiseMethod, layer: Depthwise) -> int:
    """Return into how many items to divide the channels of `layer`, if it has too few rows of tiles for the threads."""
    batch, height, _, channel_count = layer.output.shape
    if method.splits_rows or is_symbolic(*layer.output.shape):
        return 1
    # Threads must not write to the same cache line.
    channel_multiple = max(
        method.tile.vector_count * method.micro_kernel.lanes, LINE_BYTES // layer.output.dtype.itemsize
    )
    row_tile_count = batch * (height // method.tile.row_count)
    counts = [count for count in range(1, MIN_PARALLEL_ROWS + 1) if channel_count % (count * channel_multiple) == 0]
    if row_tile_count >= MIN_PARALLEL_ROWS or not counts:
        return 1
    return min(counts, key=lambda count: (round_up(count * row_tile_count, 4) / count, count))


def _list_tile_sizes(extent: int, tile_size: int) -> list[int]:
    return [tiled.tile.extent for tiled in tile_axis({}, make_axis(extent), tile_size)]


def choose_transpose_method(isa: InstructionSet, nest: CopyNest) -> TransposeMethod | None:
    """Return the method that transposes `nest` in registers, or None if it should run as elementwise work."""
    input_axis, output_axis = (
        next((axis for axis in nest.axes if axis.strides[operand] == 1), None) for operand in ("input", "output")
    )
    if input_axis is None or output_axis is None or input_axis is output_axis:
        return None
    if get_size_estimate(output_axis.extent) < 3 or "input" not in output_axis.strides:
        return None
    tile_size = min(isa.vector_bytes // nest.operands["output"].dtype.itemsize, MAX_TRANSPOSE_TILE)
    return TransposeMethod(input_axis, output_axis, tile_size)


def should_count_ranks(isa: InstructionSet, layer: TopK) -> bool:
    """Return whether comparing all pairs of keys of a row costs less than passing the selected ones through a heap."""
    length = layer.input.shape[-1]
    if is_symbolic(length):
        return False
    comparison_count = length * ceil_div(length * layer.input.dtype.itemsize, isa.vector_bytes)
    return comparison_count <= COMPARISONS_PER_HEAP_ENTRY * get_size_estimate(layer.output.shape[-1])


def choose_cumulative_sum_method(isa: InstructionSet) -> CumulativeSumMethod:
    return CumulativeSumMethod(vector_length=4 * isa.lanes)


def choose_fourier_method(isa: InstructionSet, layer: RealFourier | ColumnFourier) -> FourierMethod:
    if isinstance(layer, RealFourier):
        # The last pass transposes a square of vectors, so the lanes are at most the root of the complex length.
        max_lanes = 1 << ((layer.input.shape[-1] // 2).bit_length() - 1) // 2
    else:
        max_lanes = MAX_FOURIER_TILE_ELEMENTS // layer.input.shape[1]
    return FourierMethod(FOURIER_RADIX, min(isa.lanes, max_lanes))


def choose_map_method(isa: InstructionSet, nest: MapNest, reduction: ReductionMethod | None = None) -> MapMethod:
    """Return the method for `nest`. `reduction` is the chosen method of its reduction, if it has one."""
    joined_row_count = _choose_joined_row_count(isa, nest)
    nest = nest.join_rows(joined_row_count)
    vector_length = _choose_vector_length(isa, nest, reduction)
    *outer_axes, last_axis = nest.axes
    last_instruction = nest.epilogue[-1]
    is_copy = not reduction and last_instruction.op in ("load", "take") and isa.long_copy_bytes < math.inf
    min_block_copy_length = 0
    if is_copy and last_axis.strides == {"output": 1, last_instruction.params[0]: 1}:
        min_block_copy_length = math.ceil(isa.long_copy_bytes / last_instruction.dtype.itemsize)
    method = MapMethod(joined_row_count, vector_length, len(outer_axes), 0, (), min_block_copy_length, reduction)

    if is_symbolic(last_axis.extent):
        tiled_ranges = tile_axis({}, last_axis, vector_length)
        short_ranges = (tiled for tiled in tiled_ranges if get_size_estimate(tiled.tiles.extent) < MIN_TILES_PER_CALL)
        outermost_tile_sizes = tuple(tiled.tile.extent for tiled in short_ranges)
        return method._replace(item_length=vector_length, outermost_tile_sizes=outermost_tile_sizes)

    # The driver takes every symbolic axis, and then further axes until the threads have enough items.
    min_grid_rank = max((index + 1 for index, axis in enumerate(outer_axes) if is_symbolic(axis.extent)), default=0)
    for grid_rank in range(min_grid_rank, len(outer_axes) + 1):
        if get_size_estimate(math.prod(axis.extent for axis in outer_axes[:grid_rank])) >= MIN_PARALLEL_ITEMS:
            return method._replace(grid_rank=grid_rank)
    if is_copy:
        item_length = COPIED_ELEMENTS_PER_ITEM
    else:
        term_count = math.prod(axis.extent for axis in nest.reduction.axes) if nest.reduction else 1
        item_length = vector_length * max(TERMS_PER_ITEM // max(vector_length * get_size_estimate(term_count), 1), 1)
    return method if last_axis.extent <= item_length else method._replace(item_length=item_length)


def _choose_joined_row_count(isa: InstructionSet, nest: MapNest) -> int:
    """Return how many short rows of `nest`, such as an image's three channels, to join so that they fill vectors."""
    if nest.reduction or len(nest.axes) < 2 or any(instruction.op == "take" for instruction in nest.epilogue):
        return 1
    rows, row = nest.axes[-2:]
    if is_symbolic(rows.extent, row.extent) or row.extent % isa.vector_bytes == 0:
        return 1
    for name in nest.find_row_operands():
        view = nest.operands[name]
        if view.buffer.data is None or is_symbolic(view.offset) or any(name in axis.strides for axis in nest.axes[:-1]):
            return 1
        if len(view.span) < view.buffer.size:  # Each band of a cascade may read another part of the constant.
            return 1
    return max((count for count in range(4, TERMS_PER_ITEM // row.extent + 1) if rows.extent % count == 0), default=1)


def _choose_vector_length(isa: InstructionSet, nest: MapNest, reduction: ReductionMethod | None) -> int:
    """Return the lanes of four registers of the widest type, or of 16-bit subtotals; fewer if the code is long."""
    axis = nest.axes[-1]
    instructions = _list_vector_instructions(nest.epilogue, axis)
    if nest.reduction:
        if nest.reduction.combine == "extremes":
            return axis.extent
        if reduction and reduction.along_rows:
            return 1 if len(nest.reduction.term) > 12 else max(isa.lanes // 2, 4)
        instructions += _list_vector_instructions(nest.reduction.term, axis)
    max_itemsize = max(instruction.dtype.itemsize for instruction in instructions)
    accesses_lanes = axis.strides["output"] == -1 or any(stride not in (-1, 1) for stride in axis.strides.values())
    if accesses_lanes or max_itemsize == 8 or len(instructions) > 3 * isa.register_count - 12:
        return isa.lanes
    # Long dependency chains need four vectors in flight, and their constants can then be read from memory.
    has_spare_registers = not nest.reduction and 4 * _count_live_vectors(nest.epilogue, axis) < isa.register_count
    if len(instructions) > isa.register_count * (1.5 if has_spare_registers else 1):
        register_count = 2
    elif reduction and reduction.sums_bytes:
        register_count = 8
    else:
        register_count = 4
    return isa.vector_bytes // max_itemsize * register_count


def _list_vector_instructions(formula: Formula, axis: Axis) -> list[Instruction]:
    """Return the last instruction of `formula`, and those that vary along `axis` outside an unlikely branch."""
    varying_indices = find_varying_instructions(formula, axis) | {len(formula) - 1}
    return [formula[index] for index in list_likely_instructions(formula) if index in varying_indices]


def _count_live_vectors(formula: Formula, axis: Axis) -> int:
    """Return the most values that vary along `axis` and are live at one point of the likely path of `formula`."""
    varying_indices = find_varying_instructions(formula, axis)
    live_indices: set[int] = set()
    max_count = 0
    for index in reversed(list_likely_instructions(formula)):
        live_indices = live_indices - {index} | varying_indices.intersection(formula[index].args)
        max_count = max(max_count, len(live_indices))
    return max_count
