"""Models with one dimension of any size. Each builder returns the net, and a function from that size to a shape."""

from neonlite.graph.tensor import F32, I8, I32, U8

from support.net import Net
from support.recurrent import build_lstm


def build_resizable_attention(dtype):
    """Build attention whose reshapes compute their shapes from the input's, as converters write them."""
    net = Net(dtype)
    x = net.add_random_input(1, 5, 24)
    length = net.add_op("GATHER", [net.add_op("SHAPE", [x], "Shape", (I32,), outType=2), net.add_ints(1)], "Gather")

    def add_reshape(tensor, *trailing_extents):
        shape = net.add_op(
            "PACK",
            [net.add_ints(1), length, *map(net.add_ints, trailing_extents)],
            "Pack",
            valuesCount=2 + len(trailing_extents),
        )
        return net.add_op("RESHAPE", [tensor, shape])

    def swap_heads_and_positions(tensor):
        return net.add_op("TRANSPOSE", [tensor, net.add_ints([0, 2, 1, 3])])

    q, k, v = (
        swap_heads_and_positions(add_reshape(net.add_dense(x, 24, 24, keepNumDims=True), 2, 12)) for _ in range(3)
    )
    scores = net.add_op("BATCH_MATMUL", [q, k], "BatchMatMul", net.make_encoding(scale=0.5), adjY=True)
    probabilities = net.add_op(
        "SOFTMAX", [scores], "Softmax", net.make_encoding(scale=1 / 256, zero_point=-128), beta=0.05
    )
    y = add_reshape(
        swap_heads_and_positions(net.add_op("BATCH_MATMUL", [probabilities, v], "BatchMatMul", net.make_encoding())), 24
    )
    y = net.add_op("ADD", [x, y], "Add", net.make_encoding(scale=0.1))
    return net.finish(y, net.add_op("MEAN", [y, net.add_ints([1])], "Reducer")), lambda n: (1, n, 24)


def build_resizable_convolutions(dtype, get_shape):
    net = Net(dtype)
    y = net.add_conv(net.add_random_input(*get_shape(5)), 6, 20, size=3)
    y = net.add_pool("MAX_POOL_2D", net.add_depthwise(y, 20, stride=2), 2)
    return net.finish(net.add_op("TRANSPOSE", [net.add_conv(y, 20, 5), net.add_ints([0, 3, 1, 2])])), get_shape


def build_resizable_winograd():
    net = Net()
    return net.finish(net.add_conv(net.add_random_input(1, 6, 5, 32), 32, 32, size=3)), lambda n: (1, 6, n, 32)


RESIZABLE_MODELS = {
    "float attention": lambda: build_resizable_attention(F32),
    "int8 attention": lambda: build_resizable_attention(I8),
    "float rows": lambda: build_resizable_convolutions(F32, lambda n: (1, n, 4, 6)),
    "uint8 columns": lambda: build_resizable_convolutions(U8, lambda n: (2, 1, n, 6)),
    "int8 squares": lambda: build_resizable_convolutions(I8, lambda n: (1, n // 3 + 1, n // 2 + 1, 6)),
    "winograd": build_resizable_winograd,
    "lstm": lambda: (build_lstm("float", batch=1), lambda n: (1, n, 13)),
}
