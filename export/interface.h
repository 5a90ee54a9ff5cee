/* Every function that gives an int gives one of these. */
enum neonlite_status {
    NEONLITE_OK = 0,
    NEONLITE_BAD_ARGUMENT = 1,      /* A null pointer, or an index or a count that is out of range. */
    NEONLITE_BAD_BUFFER = 2,        /* Of the wrong size, not aligned to its elements, or overlapping another. */
    NEONLITE_UNSUPPORTED_SHAPE = 3, /* The library has no code for inputs of these shapes. */
    NEONLITE_RUN_FAILED = 4,        /* The data is at fault, as with an index out of range. */
    NEONLITE_NO_MEMORY = 5,
    NEONLITE_UNSUPPORTED_CPU = 6,
    NEONLITE_NEEDS_HOST = 7         /* Some nodes are not in the library, so it serves only as a delegate. */
};

/* As TfLiteType numbers them. */
enum neonlite_type {
    NEONLITE_FLOAT32 = 1,
    NEONLITE_INT32 = 2,
    NEONLITE_UINT8 = 3,
    NEONLITE_INT64 = 4,
    NEONLITE_BOOL = 6,
    NEONLITE_INT16 = 7,
    NEONLITE_COMPLEX64 = 8,
    NEONLITE_INT8 = 9,
    NEONLITE_FLOAT16 = 10
};

/* A model's working memory, state and threads. One thread may use it at a time. */
typedef struct neonlite_instance neonlite_instance;

/* An entry to the model. One that declares none has a single one, named "". */
typedef struct {
    const char *name;
    int input_count, output_count;
} neonlite_signature;

/* Its pointers last as long as the instance. The numbers in `shape` change with a resize or a run. */
typedef struct {
    const char *name;
    const int32_t *shape;
    size_t bytes;
    const float *scales; /* A stored q stands for scale * (q - zero_point). */
    int type, rank;
    int scale_count;     /* 0 if it is not quantized. If over 1, there is one for each index of `quantized_axis`. */
    int zero_point, quantized_axis;
    int is_dynamic;      /* Whether it is an output whose shape follows from the data, and so is that of the last run. */
    uint32_t open_axes;  /* A bit for each axis that the model leaves open. */
} neonlite_tensor;

/* Dense, in row-major order. */
typedef struct {
    void *data;
    size_t bytes;
} neonlite_buffer;

typedef struct {
    int x, y, width, height;
} neonlite_area;

/* A kind of camera frame that the library converts. */
typedef struct {
    const char *format;
    size_t bytes;
    int width, height, stride;
    int signature, input;         /* What it is converted for. */
    neonlite_area source, target; /* The part of the frame that is used, and where that lies in the input. */
} neonlite_frame;
