// The transpose for GPUs. A work-group reads a tile along x, and writes it along y:
//
//         TILE_X                    local memory holds src's bits, row by row. Each band of
//       +--------+                  WIDTH_Y rows starts SKEW elements late, so that neighbouring
//       |--> --> |       |  |       work-items, which gather from neighbouring bands, meet
//       |--> --> |  ==>  v  v       different banks.
//       +--------+ TILE_Y

#include "gpu/generic/reorder/transpose.h"

#define VECTORS_X (TILE_X / WIDTH_X)
#define VECTORS_Y (TILE_Y / WIDTH_Y)
#define place(x, y) ((y) * TILE_X + (x) + (y) / WIDTH_Y * SKEW)

typedef src_access LocalVector __attribute__((aligned(LOCAL_ALIGNMENT)));
typedef union { dst_access whole; dst_t lanes[WIDTH_Y]; } DstVector;

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void transpose(PARAMS) {
    local src_t tile[place(0, TILE_Y)] __attribute__((aligned(16)));
    DECLARE_TILE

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
        if (IS_WHOLE(y))
            *(global dst_access*)target = out.whole;
        else
            UNROLLED(i, WIDTH_Y) if (y + i >= Y_START && y + i < Y_END) target[i] = out.lanes[i];
    }
}
