// Gather and scatter: the stored bits move, and `indices` says where along one axis.
//
//   gather   dst[i] = src[indices[i]]      an index outside src gives zeros
//   SCATTER  dst[indices[i]] = src[i]      an index outside dst is skipped
//
// The axis is that of the rows if BY_ROWS, else that of the columns. M and N belong to the tensor
// that is walked in order, and LIMIT is the other one's extent along the axis.

// Declares the row and column in the other tensor, and whether they exist.
#define LOOK_UP(m, n)                                                           \
    const indices_t index = indices_get(indices_offset(0, 0, BY_ROWS ? m : n)); \
    const idx row = BY_ROWS ? index : m, column = BY_ROWS ? n : index;          \
    const bool exists = 0 <= index && index < LIMIT

INLINE void move_element(PARAMS, idx b, idx m, idx n) {
    LOOK_UP(m, n);
#if SCATTER
    if (exists) dst_put(dst_offset(b, row, column), src_get(src_offset(b, m, n)));
#else
    dst_put(dst_offset(b, m, n), exists ? src_get(src_offset(b, row, column)) : (src_t)0);
#endif
}

#ifdef SPAN
INLINE void process_chunk(PARAMS, idx b, idx m, idx n) {
    if (!BY_ROWS || n + 8 > N) {
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (N % 8 == 0 || n + i < N) move_element(ARGS, b, m, n + i);
        return;
    }
    LOOK_UP(m, n);
#if SCATTER
    if (exists) dst_put8(b, row, column, src_get8(b, m, n));
#else
    dst_put8(b, m, n, exists ? src_get8(b, row, column) : (src_t8)0);
#endif
}

#define COLUMNS N
#include "gpu/generic/chunks.h"

kernel void indexed_vector(PARAMS) { process_own_chunks(ARGS); }
#else
kernel void indexed_ref(PARAMS) {
    const long item = get_global_id(0);
    if (item < (long)BATCH * M * N) move_element(ARGS, item / N / M, item / N % M, item % N);
}
#endif
