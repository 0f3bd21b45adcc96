"""Sizes at which a lowering changes its algorithm. Only the rounding of floats depends on them."""

CHUNK_BYTES = 12 * 2**20
"""How much memory a layer may use on one chunk of a batch, so that it stays in a CPU's cache.

Much less would leave threads idle.
"""

BAND_BYTES = 8 * 2**20
"""About how many bytes of patches a CPU gathers at a time, in whole rows of windows."""

GPU_BAND_BYTES = 16 * 2**20
"""The same on an accelerator, for a product's int32 sums too. It is a third of an H100's cache."""

GPU_TILE = 128
"""A product's bands are a multiple of this many rows or columns, which a GPU's tiles divide."""

GPU_SMALL_PRODUCT = 4 * 2**20
"""A product with a float result that stores no more bytes than this is never cut into bands."""

GPU_PRODUCT_BANDS = 16
"""The most bands of such a product. Each reads the whole of the other operand again."""

GPU_FLOAT8_TERMS = 64
"""From this many terms to a block, two fp8 operands multiply as they are, with a sum for each."""

SHORT_RUN = 32
"""A block that does not divide its axis is cut into runs that do, if they are at least this long.

Otherwise the codes are padded, which copies them.
"""

GPU_BANDS = 64
"""The most bands on a GPU, which are unrolled. Past that they grow, or compile time would."""

SMALL_WINDOW = 49
"""Up to this many cells a window is unrolled. Past it, compile time and memory would grow."""

SMALL_KERNEL = 256
"""Up to this many weights, a CPU multiplies slices faster than it gathers patches for a dot."""

POINTWISE_CHANNELS = 8
"""From this many channels, a CPU takes both gradients of a 1x1 convolution as matrix products.

With fewer, that of the kernel needs care against drift.
"""

VECTOR_CODES = 16
"""The fewest codes that a CPU moves as one vector."""

LONG_RUN = 80
"""A CPU copies a run of this many codes as vectors, and a shorter one code by code."""

DOT_TERMS = 4
"""A CPU's int8 dot is faster on a multiple of this many terms."""

DOT_COLUMNS = 64
"""A CPU's dot takes little less time on fewer columns than this, and likes a multiple of them."""

DOT_SIDE = 2
"""The fewest rows and columns for which a CPU has a fast int8 dot."""

FEW_ROWS = 16
"""Up to this many rows, a dot costs little more than reading the other operand."""

FEW_WEIGHTS = 2**17
"""Up to this many weights, a sum is as fast as a dot with ones, and XLA folds it if it can."""

SHORT_SUM = 32
"""Up to this many terms, XLA sums a kernel's codes in one loop. More take a dot with ones."""

GROUP_BYTES = 64 * 2**20
"""The most bytes of sums, one for each block, that a product holds. Past it, blocks take turns."""

SMALL_MATRIX = 2**14
"""Up to this many codes, a CPU converts them all to floats before it multiplies them by floats."""

FUSED_ROWS = 2
"""Up to this many rows of floats, a CPU multiplies them by each code as it reads it.

If the summed axis is not the last in memory, only a single row is faster that way.
"""

COLUMN_BYTES = 8 * 2**20
"""For more rows, about how many bytes of floats a CPU makes from codes at a time.

It never makes more than about a quarter of a weight.
"""

SMALL_WEIGHT = 2**18
"""Up to this many codes, a float product or convolution dequantizes a weight whole."""

WEIGHT_BANDS = 8
"""A larger one is dequantized in so many bands. Each reads the whole of the other operand again."""

THIN_MATRIX = 3
"""Between matrices up to this wide, XLA on a CPU adds products one after another in float32."""

LONG_FLOAT_SUM = 4096
"""Past this many terms such a sum drifts."""

VERY_LONG_FLOAT_SUM = 2**15
"""Past this many terms, the sums of wider matrices can drift by 1e-3 too."""

ORDERED_SUM_UNROLL = 16
"""The most terms of an ordered sum that a CPU adds without a loop, which is quick to compile."""

LONG_CHAIN = 6
"""From this many layers without products, a result with several readers is kept in memory.

Without it an unrolled LSTM of 49 steps takes twice as long to compile.
"""

BAG_ELEMENTS = 2**18
"""How many elements of a table `embedding_bag` dequantizes at a time. They fit a CPU's cache."""

VALUES_PER_BIN = 2
"""From this many values for each bin of a histogram, `method="mse"` searches that in their place.

Unlike the others, this one can change which of some nearly equal ranges is chosen.
"""
