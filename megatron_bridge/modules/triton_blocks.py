"""How our Triton kernels divide a tensor of equally long vectors among their programs."""

import functools

BLOCK_VALUES = 4096  # that one program takes at a time, unless a single vector has more


@functools.cache
def block_shape(size: int) -> tuple[int, int]:
    """Returns the vectors and the columns of a block, for vectors of `size` values. Both are powers of two."""
    columns = 1 << (size - 1).bit_length()
    return max(BLOCK_VALUES // columns, 1), columns
