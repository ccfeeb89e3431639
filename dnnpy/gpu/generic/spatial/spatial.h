// What pooling and resampling share. The axes are [N, space..., C] if BY_CHANNELS, and else
// [N, C, space...]. A chunk is 8 elements along the last; chunks.h deals them out.
//
// A Point has three spatial indices, of which those that the tensors lack are 0. ID, IH and IW are
// src's extents, and OD, OH and OW dst's. The includer defines `element_at` and `chunk_at`.

typedef struct {
    idx n, c, d, h, w;
} Point;

// The accessors of src take a Point in place of the batch and the row.
#undef src_offset
#define src_offset(point, i, j) (SRC_OFFSET(point, j))
#define LAST(point) (BY_CHANNELS ? point.c : point.w)
#define READ(width, point) src_load##width(point, 0, LAST(point))

INLINE real element_at(PARAMS, Point out);

INLINE void process_element(PARAMS, idx b, idx m, idx n) {
    store_result(element_at(ARGS, (Point){DST_POINT}), b, m, n);
}

#ifdef SPAN
INLINE real8 chunk_at(PARAMS, Point out);

INLINE void process_chunk(PARAMS, idx b, idx m, idx n) {
    if (N % 8 == 0 || n + 8 <= N) {
        store_result8(chunk_at(ARGS, (Point){DST_POINT}), b, m, n);
        return;
    }
#pragma unroll 1
    for (; n < N; n++) process_element(ARGS, b, m, n);
}

#define COLUMNS N
#include "gpu/generic/chunks.h"

kernel void spatial_vector(PARAMS) { process_own_chunks(ARGS); }
#else
kernel void spatial_ref(PARAMS) {
    const long item = get_global_id(0);
    if (item < (long)BATCH * M * N) process_element(ARGS, item / N / M, item / N % M, item % N);
}
#endif
