// The transpose for CPUs: one work-item walks its tile in squares, and turns each in registers.
//
// Interleaving the upper half of the rows with the lower, log2(SIDE) times, transposes them:
//
//     a b c d       a i b j       a e i m
//     e f g h  ==>  c k d l  ==>  b f j n
//     i j k l       e m f n       c g k o
//     m n o p       g o h p       d h l p

#include "gpu/generic/reorder/transpose.h"

#define SIDE WIDTH_X

typedef src_row Row __attribute__((aligned(1)));
typedef union { src_row whole; src_t lanes[SIDE]; } EdgeRow;

INLINE void turn(src_row* rows) {
    UNROLLED(step, LOG2_SIDE) {
        src_row mixed[SIDE];
        UNROLLED(i, SIDE / 2) {
            mixed[2 * i].even = rows[i].lo, mixed[2 * i].odd = rows[SIDE / 2 + i].lo;
            mixed[2 * i + 1].even = rows[i].hi, mixed[2 * i + 1].odd = rows[SIDE / 2 + i].hi;
        }
        UNROLLED(i, SIDE) rows[i] = mixed[i];
    }
}

kernel __attribute__((reqd_work_group_size(1, 1, 1))) void transpose_squares(PARAMS) {
    DECLARE_TILE
#pragma unroll 1
    for (idx x = x0; x < min(x0 + TILE_X, (idx)X_END); x += SIDE) {
#pragma unroll 1
        for (idx y = y0; y < min(y0 + TILE_Y, (idx)Y_END); y += SIDE) {
            src_row rows[SIDE];
            EdgeRow edge[SIDE];
            const idx last = x + SIDE - 1;
            if (IN_SRC(last, y) && IN_SRC(last, y + SIDE - 1)) {
                UNROLLED(i, SIDE) rows[i] = *(global const Row*)(src_ptr + SRC_AT(x, y + i));
            } else {
#pragma unroll 1
                for (int i = 0; i < SIDE; i++) {
                    edge[i].whole = 0;
                    if (IN_SRC(last, y + i))
                        edge[i].whole = *(global const Row*)(src_ptr + SRC_AT(x, y + i));
                    else
                        for (int j = 0; IN_SRC(x + j, y + i); j++)
                            edge[i].lanes[j] = src_ptr[SRC_AT(x, y + i) + j];
                }
                UNROLLED(i, SIDE) rows[i] = edge[i].whole;
            }
            turn(rows);

            // Rows outside src are zero already, so only padding along x needs the slow path.
            if (COPIES_BITS && last < X_END && IS_WHOLE(y) && !IS_PADDING(last, y)) {
                UNROLLED(j, SIDE) *(global Row*)(dst_ptr + DST_AT(x + j, y)) = rows[j];
                continue;
            }
            UNROLLED(j, SIDE) edge[j].whole = rows[j];
            const int first = max(Y_START - y, (idx)0), end = min(Y_END - y, (idx)SIDE);
#pragma unroll 1
            for (int j = 0; j < SIDE && x + j < X_END; j++)
                for (int i = first; i < end; i++)
                    dst_ptr[DST_AT(x + j, y) + i] =
                        IS_PADDING(x + j, y + i)
                            ? 0
                            : converted(ARGS, edge[j].lanes[i], INDICES(x + j, y + i));
        }
    }
}
