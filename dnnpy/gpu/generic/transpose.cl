// Copies between layouts whose innermost axes differ: x in src, and y in dst.
//
// A work-group reads a tile in vectors along x, and writes it in vectors along y:
//
//         TILE_X                    local memory holds src's bits, row by row. Each band of
//       +--------+                  WIDTH_Y rows starts SKEW elements late, so that neighbouring
//       |--> --> |       |  |       work-items, which gather from neighbouring bands, meet
//       |--> --> |  ==>  v  v       different banks.
//       +--------+ TILE_Y
//
//   X_END, Y_START, Y_END    what is written, padding included. x counts as src does, and y as dst
//   WIDTH_X, WIDTH_Y         the elements in a vector
//   DECLARE_INDICES(group)   declares tile_x, tile_y and the indices of the other axes
//   SRC_AT, DST_AT           offsets; IN_SRC says whether src may be read, IS_PADDING what is zero
//   INDICES                  b, m and n for the parameters and the epilogue

#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)
#define VECTORS_X (TILE_X / WIDTH_X)
#define VECTORS_Y (TILE_Y / WIDTH_Y)
#define place(x, y) ((y) * TILE_X + (x) + (y) / WIDTH_Y * SKEW)

typedef src_access LocalVector __attribute__((aligned(LOCAL_ALIGNMENT)));
typedef union { dst_access whole; dst_t lanes[WIDTH_Y]; } DstVector;

INLINE dst_t converted(PARAMS, src_t raw, idx b, idx m, idx n) {
#if COPIES_BITS
    return raw;
#else
    return result((src_decode(raw) - src_zero_points_load(b, m, n)) * src_scales_load(b, m, n), b, m, n);
#endif
}

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void transpose(PARAMS) {
    local src_t tile[place(0, TILE_Y)] __attribute__((aligned(16)));
    DECLARE_INDICES(get_group_id(0))
    const idx x0 = tile_x * TILE_X, y0 = Y_START / WIDTH_Y * WIDTH_Y + tile_y * TILE_Y;

    for (uint first = get_local_id(0); first < VECTORS_X * TILE_Y; first += GROUP * LOADS) {
        src_access loaded[LOADS];
        UNROLLED(i, LOADS) {
            const uint vector = first + i * GROUP;
            const idx x = x0 + vector % VECTORS_X * WIDTH_X, y = y0 + vector / VECTORS_X;
            loaded[i] = IN_SRC(x, y) ? *(global const src_access*)(src_ptr + SRC_AT(x, y)) : 0;
        }
        UNROLLED(i, LOADS) {
            const uint vector = first + i * GROUP;
            *(local LocalVector*)(tile + place(vector % VECTORS_X * WIDTH_X, vector / VECTORS_X)) = loaded[i];
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    for (uint vector = get_local_id(0); vector < VECTORS_Y * TILE_X; vector += GROUP) {
        const uint column = vector / VECTORS_Y, row = vector % VECTORS_Y * WIDTH_Y;
        const idx x = x0 + column, y = y0 + row;
        if (x >= X_END || y >= Y_END) continue;
        local const src_t* const band = tile + place(column, row);
        DstVector out;
        UNROLLED(i, WIDTH_Y)
            out.lanes[i] = IS_PADDING(x, y + i) ? 0 : converted(ARGS, band[i * TILE_X], INDICES(x, y + i));
        global dst_t* const target = dst_ptr + DST_AT(x, y);
        if ((Y_START % WIDTH_Y == 0 || y >= Y_START) && (Y_END % WIDTH_Y == 0 || y + WIDTH_Y <= Y_END))
            *(global dst_access*)target = out.whole;
        else
            UNROLLED(i, WIDTH_Y) if (y + i >= Y_START && y + i < Y_END) target[i] = out.lanes[i];
    }
}
