"""The highest supported version of each operator. A later version may have options that the lowering does not read.

A version adds types, ranks or options. Before raising one, see what it adds in the host's `op_version.cc` and
`builtin_op_data.h`. A new type is rejected unless the operator lists it, but a new option must be read by the lowering.
These options are left unread, since they leave the result within the promised accuracy or duplicate tensor properties:

- `asymmetric_quantize_inputs` selects how the host quantizes float activations for int8 weights.
- `pot_scale_int16` selects the host's method for sums of int16 whose scales are powers of two.
- `quantized_bias_type` is the type of the bias, and so the width of the host's sums.
- `diagonal_recurrent_tensors` goes with recurrent weights of rank 1, which are unsupported.
- The output types of ARG_MAX, ARG_MIN, CAST and SHAPE, and the number of outputs of SPLIT and SPLIT_V.
"""

_OPERATORS_BY_VERSION = {
    1: """ADD_N CEIL COMPLEX_ABS CONV_3D CUMSUM DENSIFY ELU EXPAND_DIMS FLOOR HARD_SWISH IMAG L2_POOL_2D
        LOCAL_RESPONSE_NORMALIZATION LOGICAL_AND LOGICAL_NOT LOGICAL_OR NEG ONE_HOT POW PRELU RANK REAL REDUCE_ALL
        REDUCE_ANY RELU_0_TO_1 RELU_N1_TO_1 RESHAPE RFFT2D ROUND SCATTER_ND SHAPE SQUARE STABLEHLO_COMPOSITE
        ATAN2 NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 MaxPoolingWithArgmax2D MaxUnpooling2D
        IF WHILE CALL_ONCE VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE
        AveragePool3D Convolution2DTransposeBias MaxPool3D TFLite_Detection_PostProcess
        aeq.hadamard_rotation gated_delta_update UNSORTED_SEGMENT_PROD""",
    2: """COS DEPTH_TO_SPACE DIV EXP FLOOR_MOD GREATER L2_NORMALIZATION LEAKY_RELU LESS_EQUAL LOG LOG_SOFTMAX
        RANGE REDUCE_PROD SELECT_V2 SIGN SIN SPACE_TO_DEPTH SQRT SQUARED_DIFFERENCE SQUEEZE SUM WHERE""",
    3: """ARG_MAX ARG_MIN AVERAGE_POOL_2D FLOOR_DIV GELU GREATER_EQUAL LESS LOGISTIC MAX_POOL_2D MEAN MIRROR_PAD
        REDUCE_MAX REDUCE_MIN RELU RELU6 RSQRT SPLIT_V TANH TILE TOPK_V2 BIDIRECTIONAL_SEQUENCE_LSTM""",
    4: """BATCH_TO_SPACE_ND BROADCAST_TO LSTM MAXIMUM MINIMUM NOT_EQUAL RESIZE_BILINEAR
        RESIZE_NEAREST_NEIGHBOR REVERSE_V2 SELECT SOFTMAX SPACE_TO_BATCH_ND UNIDIRECTIONAL_SEQUENCE_LSTM""",
    5: "ABS EQUAL FILL PACK SPLIT SUB SVDF TRANSPOSE_CONV",
    6: "ADD BATCH_MATMUL DYNAMIC_UPDATE_SLICE EMBEDDING_LOOKUP GATHER_ND PAD PADV2 QUANTIZE UNPACK",
    7: "CONCATENATION DEPTHWISE_CONV_2D",
    8: "CONV_2D GATHER MUL SLICE STRIDED_SLICE",
    9: "TRANSPOSE",
    10: "CAST DEQUANTIZE",
    18: "FULLY_CONNECTED",
}
HIGHEST_VERSIONS = {name: version for version, names in _OPERATORS_BY_VERSION.items() for name in names.split()}
