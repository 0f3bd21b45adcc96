"""Sizes at which a lowering changes its algorithm. No result depends on them, beyond rounding."""

POOL_UNROLL = 27
"""The most cells of a pool that one fused loop spells out. Compile time grows with them."""

OVERLAPPING_CELLS = 9
"""A CPU pools overlapping windows of more cells than this an axis at a time."""

NATIVE_WINDOW = 64
"""The most cells that an accelerator pools with one window reduction, which stores nothing.

A larger window that overlaps its neighbours is less work an axis at a time.
"""

BRANCHES = 8
"""The most terms in each level of a tree of sums or maxima. At most `POOL_UNROLL`."""

MANY_WINDOWS = 256
"""From this many results, a CPU gathers a cell of each adaptive window at a time."""

FEW_TERMS = 4
"""Up to this many terms, a second sum in the same loop costs a CPU less than to check the first."""

TILED_CHANNELS = 16
"""From this many channels, which fill a CPU's vectors, large tiles are pooled as small ones first.

The CPU then reads only a few rows of the image at a time.
"""

DEPTHWISE_UNROLL = 49
"""The most taps of a depthwise convolution that one fused loop spells out."""

FOLDED_ROWS = 16
"""The most rows of products that a CPU adds up before it stores them, for a kernel's gradient."""

RESIZE_UNROLL = 16
"""The most cells that a resize weighs one by one. More are gathered together and summed."""

SAMPLE_UNROLL = 16
"""The most taps of a sample that one fused loop spells out. Compile time grows with them."""

SPLAT_CHUNK = 2**16
"""How many elements a CPU scatters at once for the gradient of sampling. They fit its cache."""

SUPPRESSION_BLOCK = 256
"""How many boxes a suppression compares with each other at once. Memory grows as its square."""

SHORT_TABLE = 32
"""Up to this many edges, comparing with them all is faster than a search, which must gather."""

HISTOGRAM_CHUNK = 2**19
"""How many values a CPU counts at a time. Each takes 12 bytes meanwhile."""

SELECTED_RANKS = 16
"""Up to this many quantiles, each is found by counting. One sort is faster for more."""

UNROLLED_ROWS = range(32, 80)
"""The widths of gathered rows that LLVM would copy with scalar moves, unless given more to do."""

WIDE_ROW = 4
"""From this width a CPU adds duplicates in float32 blocks, since float64 is slow on wide rows."""

COUNT_STRIDE = 128
"""A scatter counts one in this many indices to find a crowded slot. A count is a scatter too."""

SCAN_BLOCK = 8
"""How many values a scan combines in each block. A block takes the square of this in work."""

SUM_UNROLL = 16
"""How many terms of a sum of arrays, such as taps or features, one fused loop spells out."""

PAIRS = 2**20
"""How many distances a CPU holds at once. They fit its cache."""

ACCELERATOR_PAIRS = 2**24
"""`PAIRS` for the search on an accelerator, which needs more to be kept busy."""

NEIGHBOR_GROUP = 32
"""A search first picks among groups of this many points, since a minimum is cheaper than top_k."""

SCREENED_FEATURES = 48
"""From this many features, a search first narrows down the candidates by a matrix product."""

FILTER_BLOCK = 64
"""How many samples a recursive filter takes as one block, by a product with a matrix."""

BLOCKED_ORDER = 64
"""The highest order at which a filter goes by blocks, whose matrices take its cube in work."""

THREAD_SHARES = 8
"""A CPU's threads share a multiple of this many elements evenly. It may vectorize no other pass."""

SHARED_PASS = 2**15
"""From this many elements, a CPU's threads share a pass that does much for each."""

SHORT_ROW = 8
"""Up to this many elements in a row, XLA vectorizes across the rows or not at all."""

READS_PER_COPY = 8
"""A gather that reads each element more often than this first stores its table, by a copy."""

CHEAP_COPY = 2**16
"""Up to this many bytes, `tricks.stored_on_cpu` uses a branch, which copies, and not a loop."""
