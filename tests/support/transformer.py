"""Small transformers, with the operators and in the forms that converters write."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from neonlite.converter.writer import OMITTED_INPUT
from neonlite.graph.tensor import BOOL, F16, F32, I8, I32, U8

from support.net import Net, generate_values


def pack_low_bit_constant(net, index, bits):
    """Convert the int8 constant `index` to packed int4 or int2, according to `bits`, and return `index`."""
    tensor, values_per_byte = net.subgraph.tensors[index], 8 // bits
    buffer = net._model.buffers[tensor.buffer]
    values = (
        np.pad(buffer.data, (0, -len(buffer.data) % values_per_byte)).reshape(-1, values_per_byte) & (1 << bits) - 1
    )
    buffer.data = np.bitwise_or.reduce(values << np.arange(0, 8, bits, dtype=U8), axis=1)
    tensor.type = getattr(schema.TensorType, f"INT{bits}")
    return index


def add_low_bit_constant(net, shape, bits=8, block=0, is_asymmetric=False):
    """Add a random matrix of `bits`-bit values, and return its index and its dequantized values.

    Sixteen bits means float16. `block` is the number of columns for each scale, or 0 for one scale in each row.
    """
    if bits == 16:
        values = generate_values(shape, F16, net.random) / 16
        return net.add_constant(values), values.astype(F32)
    values = net.random.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), shape).astype(I8).clip(-127)
    scales = net.random.uniform(0.1, 0.2, (shape[0], shape[1] // (block or shape[1]))).astype(F16) / 2 ** (bits - 2)
    zero_points = net.random.integers(values.min(), values.max(), (shape[0], 1))
    if not is_asymmetric:
        zero_points[:] = 0
    index = net.add_constant(values, scales[:, 0])
    quantization = net.subgraph.tensors[index].quantization
    quantization.zeroPoint = zero_points.ravel()
    if block:
        quantization.scale = quantization.zeroPoint = None
        quantization.detailsType = schema.QuantizationDetails.BlockwiseQuantization
        quantization.details = details = schema.BlockwiseQuantizationT()
        details.scales = net.add_constant(scales)
        details.zeroPoints = -1
        details.blockSize = block
    dequantized = (values - zero_points) * np.repeat(scales.astype(F32), shape[1] // scales.shape[1], axis=1)
    return pack_low_bit_constant(net, index, bits) if bits < 8 else index, dequantized.astype(F32)


class Transformer(Net):
    """A net with the operators of a transformer, composites and named signatures."""

    def __init__(self, dtype=F32, seed=0):
        super().__init__(dtype, seed)
        self._model.signatureDefs = []
        self._pending_decompositions = []

    def add_reshape(self, x, *shape):
        return self.add_op("RESHAPE", [x, self.add_ints(shape)])

    def add_transpose(self, x, *order):
        return self.add_op("TRANSPOSE", [x, self.add_ints(order)])

    def add_scalar(self, value):
        return self.add_constant(np.float32(value))

    def add_matmul(self, x, y, output=None, **fields):
        return self.add_op("BATCH_MATMUL", [x, y], "BatchMatMul", output, **fields)

    def add_sum(self, x, y):
        return self.add_op("ADD", [x, y], "Add")

    def add_product(self, x, y):
        return self.add_op("MUL", [x, y], "Mul")

    def add_softmax(self, x, beta=1.0):
        return self.add_op("SOFTMAX", [x], "Softmax", self.make_encoding(scale=1 / 256, zero_point=-128), beta=beta)

    def add_linear(self, x, weights):
        inputs = [x, weights, OMITTED_INPUT]
        return self.add_op(
            "FULLY_CONNECTED", inputs, "FullyConnected", version=12, keepNumDims=True, asymmetricQuantizeInputs=True
        )

    def add_composite(self, inputs, build_decomposition, outputs=1, name="test.unknown"):
        """Add a STABLEHLO_COMPOSITE with `outputs` outputs.

        `build_decomposition` maps input tensors to outputs. `to_bytes` calls it, after all signatures have their
        subgraphs.
        """
        results = [self.add_tensor((), F32) for _ in range(outputs)]
        self.add_operator("STABLEHLO_COMPOSITE", inputs, results)
        operator = self.subgraph.operators[-1]
        options = schema.StableHLOCompositeOptionsT()
        operator.builtinOptions2Type = schema.BuiltinOptions2.StableHLOCompositeOptions
        operator.builtinOptions2 = options
        options.name, options.compositeAttributes = name, [0]
        self._pending_decompositions.append((options, [self.get_encoding(x) for x in inputs], build_decomposition))
        return results if outputs > 1 else results[0]

    def add_signature(self, name, inputs, outputs):
        """Finish the current subgraph as signature `name`. `inputs` and `outputs` map names to tensor indices."""
        self.add_outputs(*outputs.values())
        self.add_signature_def(name, len(self._model.subgraphs) - 1, inputs, outputs)
        return self

    def to_bytes(self):
        while self._pending_decompositions:
            options, encodings, build_decomposition = self._pending_decompositions.pop(0)
            options.decompositionSubgraphIndex = len(self._model.subgraphs)
            self.start_subgraph()
            # The inputs' order differs from that of their indices, which are all that the host's C interface exposes.
            inputs = [self.add_input((), *encoding) for encoding in reversed(encodings)][::-1]
            self.subgraph.inputs = inputs
            self.add_outputs(*np.atleast_1d(build_decomposition(*inputs)).tolist())
        return super().to_bytes()

    def add_rms_norm(self, x, width):
        def build_decomposition(x, gains):
            mean = self.add_op("MEAN", [self.add_product(x, x), self.add_ints([-1])], "Reducer", keepDims=True)
            return self.add_product(
                self.add_product(x, self.add_op("RSQRT", [self.add_sum(mean, self.add_scalar(1e-5))])), gains
            )

        return self.add_composite(
            [x, self.add_constant(np.linspace(0.5, 1.5, width, dtype=F32))], build_decomposition, name="odml.rms_norm"
        )

    def add_grouped_attention(self, q, k, v, mask, sizes):
        """Add grouped-query attention as litert-torch decomposes it. The operands are [1, positions, heads, depth]."""
        rows, keys, kv_heads, group_size, depth = sizes

        def repeat_heads(x):
            x = self.add_reshape(self.add_transpose(x, 0, 2, 1, 3), 1, kv_heads, 1, keys, depth)
            x = self.add_op("BROADCAST_TO", [x, self.add_ints([1, kv_heads, group_size, keys, depth])], version=2)
            return self.add_reshape(x, kv_heads * group_size, keys, depth)

        scale = self.add_scalar(depth**-0.25)
        q = self.add_reshape(
            self.add_transpose(self.add_product(q, scale), 0, 2, 1, 3), kv_heads * group_size, rows, depth
        )
        scores = self.add_matmul(q, self.add_transpose(self.add_product(repeat_heads(k), scale), 0, 2, 1))
        probabilities = self.add_reshape(
            self.add_softmax(self.add_sum(scores, mask)), kv_heads * group_size, rows, keys
        )
        y = self.add_reshape(self.add_matmul(probabilities, repeat_heads(v)), 1, kv_heads * group_size, rows, depth)
        return self.add_transpose(y, 0, 2, 1, 3)


VOCABULARY_SIZE, WIDTH, LENGTH = 40, 32, 48


def build_language_model(seed=0):
    """Return a net with the signatures `prefill_8` and `decode`. Each KV cache is an input and output of one name."""
    net = Transformer()
    for name, rows in (("prefill_8", 8), ("decode", 1)):
        if rows == 1:
            net.start_subgraph()
        net.random = np.random.default_rng(seed)
        inputs = {"tokens": net.add_input((1, rows), I32), "input_pos": net.add_input((rows,), I32)}
        inputs |= {f"kv_cache_{side}": net.add_random_input(1, LENGTH, 2, 8) for side in "kv"}
        causal = np.triu(np.full((LENGTH, LENGTH), -np.inf, F32), 1)
        mask = net.add_op("GATHER", [net.add_constant(causal), inputs["input_pos"]], "Gather")
        mask = net.add_reshape(mask, 1, 1, rows, LENGTH)
        x = net.add_op("GATHER", [net.add_random_constant(VOCABULARY_SIZE, WIDTH), inputs["tokens"]], "Gather")

        def add_projection(x, outputs):
            return net.add_linear(x, net.add_constant(generate_values((outputs, WIDTH), F32, net.random) / 10))

        normalized = net.add_rms_norm(x, WIDTH)
        start = net.add_op("SLICE", [inputs["input_pos"], net.add_ints([0]), net.add_ints([1])])
        origin = net.add_op("CONCATENATION", [net.add_ints([0]), start, net.add_ints([0, 0])], "Concatenation")
        outputs = {}
        for key in ("kv_cache_k", "kv_cache_v"):
            update = net.add_reshape(add_projection(normalized, 16), 1, rows, 2, 8)
            outputs[key] = net.add_op("DYNAMIC_UPDATE_SLICE", [inputs[key], update, origin])
            net.subgraph.tensors[outputs[key]].shape = [1, LENGTH, 2, 8]
        operands = [net.add_reshape(add_projection(normalized, WIDTH), 1, rows, 4, 8), *outputs.values(), mask]
        y = net.add_composite(operands, lambda *x, rows=rows: net.add_grouped_attention(*x, (rows, LENGTH, 2, 2, 8)))
        outputs["logits"] = add_projection(net.add_sum(x, net.add_reshape(y, 1, rows, WIDTH)), VOCABULARY_SIZE)
        net.subgraph.tensors[outputs["logits"]].shape = [1, rows, VOCABULARY_SIZE]
        net.add_signature(name, inputs, outputs)
    return net


def build_attention(rows, keys, depth, features, mask=None, layout="", heads=2, fill=-1e9):
    """Return a net with one attention block. `layout` names the operands ("q", "k", "v") that are stored transposed.

    A boolean `mask` selects `fill` in place of a score.
    """
    net = Transformer()
    shapes = {"q": (rows, depth), "k": (keys, depth), "v": (keys, features)}
    q, k, v = (
        net.add_random_input(heads, *(shape[::-1] if name in layout else shape)) for name, shape in shapes.items()
    )
    scores = net.add_product(
        net.add_matmul(q, k, adjX="q" in layout, adjY="k" not in layout), net.add_scalar(0.5 / depth**0.5)
    )
    if mask is not None and mask.dtype == BOOL:
        scores = net.add_op("SELECT_V2", [net.add_fixed_input(mask), scores, net.add_scalar(fill)], output=(F32,))
    elif mask is not None:
        scores = net.add_sum(scores, net.add_fixed_input(mask))
    return net.finish(net.add_matmul(net.add_softmax(scores), v, adjY="v" in layout))


def build_band_mask(rows, keys, first, end, masked_value=-np.inf):
    """Return an additive mask in which row `r` attends to the keys from `first + r` up to `end + r`."""
    distance = np.arange(keys) - np.arange(rows)[:, None]
    return np.where((first <= distance) & (distance < end), 0, masked_value).astype(F32)


def build_nested_composite(factor=3):
    """Return a composite inside a composite, whose result depends on the order of inputs and of outputs."""
    net = Transformer()

    def build_inner(x, y):
        return net.add_op("SUB", [net.add_product(x, net.add_scalar(factor)), y], "Sub")

    def build_outer(x, y):
        first = net.add_op("TANH", [x])
        return net.add_composite([y, first], build_inner), first

    difference, bounded = net.add_composite(
        [net.add_random_input(2, 5), net.add_random_input(5)], build_outer, outputs=2
    )
    return net.finish(net.add_op("NEG", [difference]), bounded)


def build_rolling_state():
    """Return a shift register, whose output state starts to be written before its input state has been read."""
    net = Transformer()
    state, new = net.add_random_input(6), net.add_random_input(2)
    retained, dropped = (
        net.add_op("SLICE", [state, net.add_ints([start]), net.add_ints([length])])
        for start, length in ((0, 4), (4, 2))
    )
    next_state = net.add_op("CONCATENATION", [net.add_op("NEG", [new]), retained], "Concatenation")
    outputs = {"state": next_state, "dropped": net.add_op("NEG", [dropped])}
    net.subgraph.tensors[next_state].shape = [6]
    net.subgraph.tensors[outputs["dropped"]].shape = [2]
    return net.add_signature("roll", {"state": state, "new": new}, outputs)
