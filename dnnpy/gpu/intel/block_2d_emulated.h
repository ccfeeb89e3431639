// The 2D block loads in plain C, with the rules of cl_intel_subgroup_2d_block_io.

EMULATION bool is_legal_2d(ulong base, int width, int height, int pitch, int x, int y, int bits) {
    const bool is_uniform = IS_UNIFORM(base) & IS_UNIFORM(width) & IS_UNIFORM(height)
                          & IS_UNIFORM(pitch) & IS_UNIFORM(x) & IS_UNIFORM(y);
    return obeys(get_sub_group_size() == 16, "a 2D load needs a whole sub-group of 16")
         & obeys(is_uniform, "lanes give a 2D load different arguments")
         & obeys(base % 64 == 0, "a surface is not 64-byte aligned")
         & obeys(width >= 64 && width <= 1 << 24 && width % 4 == 0, "a surface's width")
         & obeys(height >= 1 && height <= 1 << 24, "a surface's height")
         & obeys(pitch >= width && pitch % 16 == 0, "a surface's pitch")
         & obeys(x * (bits / 8) % 4 == 0, "a 2D block does not start on 4 bytes");
}

// `count` elements of `bits` bits, from (x, y) on in steps of (dx, dy), with the first lowest.
EMULATION uint gather_2d(
        global const uchar* base, int width, int height, int pitch, int bits, int count, int x, int y, int dx, int dy) {
    uint word = 0;
#pragma unroll 1
    for (int byte = 0; byte < count * bits / 8; byte++) {
        const int i = byte * 8 / bits, row = y + i * dy, column = (x + i * dx) * (bits / 8) + byte % (bits / 8);
        if (row >= 0 && row < height && column >= 0 && column < width)
            word |= (uint)base[(long)row * pitch + column] << 8 * byte;
    }
    return word;
}

#define BLOCK_2D_(kind, bits, rows, columns, blocks, s, y, ...)                                           \
    do {                                                                                                  \
        const Surface s_ = (s);                                                                           \
        const int x_ = X_OF(s_, bits), y_ = (y);                                                          \
        const uint poison_ = is_legal_2d((ulong)s_.base, s_.width, s_.height, s_.pitch, x_, y_, bits) - 1; \
        EMULATED_##kind(bits, rows, columns, blocks, __VA_ARGS__);                                        \
    } while (0)
#define FILL_2D(to, values, bits, count, x, y, dx, dy)    \
    _Pragma("unroll 1") for (int i_ = 0; i_ < (values); i_++) \
        (to)[i_] = poison_ | gather_2d(s_.base, s_.width, s_.height, s_.pitch, bits, count, x_ + (x), y_ + (y), dx, dy)

// A lane gets its share of each row of the first block, and then of the next block.
#define EMULATED_read(bits, rows, columns, blocks, to) \
    FILL_2D(to, rows * blocks, bits, columns / 16, i_ / rows * columns + LANE * (columns / 16), i_ % rows, 1, 0)
// A lane gets a column of one block, packed into words.
#define EMULATED_read_transform(bits, rows, columns, blocks, to) \
    FILL_2D(to, rows * bits / 32, bits, 32 / bits, LANE, i_ * (32 / bits), 0, 1)
// A lane gets a row of one block.
#define EMULATED_read_transpose(bits, rows, columns, blocks, to) FILL_2D(to, columns, bits, 1, i_, LANE, 0, 0)
#define EMULATED_prefetch(...)
