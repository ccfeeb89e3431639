// 2D block loads, on sub-groups of 16. They read zeros outside a surface, so edges need no masks.
//
// A surface must start on 64 bytes, and be from 64 bytes to one pitch wide. A matrix may start on
// any 4 bytes, so one of two surfaces stands for it, each within those limits:
//
//      | skew |  64 bytes  |  the rest of a row  |
//      +-------------------+                           for blocks in the first 64 bytes
//      |  64 bytes  +----------------------------+     for the others
//
// That needs rows of 128 bytes or more, in multiples of 4, and a pitch in multiples of 16.

#include "gpu/intel/xmx.h"

// `x` is where the block starts. All but the height count bytes.
typedef struct { global uchar* base; int width, height, pitch, x; } Surface;

// For a block of up to 64 bytes that starts `column` bytes into the rows, on a multiple of its size.
INLINE Surface surface_at(global const void* matrix, int width, int height, int pitch, int column) {
    const int shift = (column < 64 ? 0 : 64) - (int)((size_t)matrix % 64);
    return (Surface){(global uchar*)matrix + shift, min(width - shift, pitch), height, pitch, column - shift};
}

#if EMULATED
#include "gpu/intel/block_2d_emulated.h"
#else
#define BLOCK_2D_(kind, bits, rows, columns, blocks, s, y, ...)                  \
    intel_sub_group_2d_block_##kind##_##bits##b_##rows##r##columns##x##blocks##c( \
        (s).base, (s).width, (s).height, (s).pitch, (int2)(X_OF(s, bits), y), ##__VA_ARGS__)
#endif
#define X_OF(surface, bits) ((surface).x >> (bits) / 16)

// Loads `blocks` blocks, side by side from row y on. `kind` is read, read_transform or read_transpose.
#define load_2d(kind, bits, rows, columns, blocks, surface, y, to) \
    BLOCK_2D_(kind, bits, rows, columns, blocks, surface, y, to)
// Brings 64 bytes of each row into the cache.
#define prefetch_2d(rows, surface, y) BLOCK_2D_(prefetch, 32, rows, 16, 1, surface, y)
