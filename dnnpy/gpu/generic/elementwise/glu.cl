// The Glu and the rest of the epilogue, for a gemm kernel that has left its product in src.

#include "_codegen/include/row_tiles.h"

INLINE void process_chunk(PARAMS, idx b, idx m, idx n) {
#if HAS_offsets
    if ((b = group_of_row(ARGS, m)) == BATCH) return;
#endif
    if (N % 8 == 0 || n + 8 <= N) {
        put_gated4(ARGS, gated_result4(ARGS, src_load8(b, m, n), b, m, n), b, m, n);
        return;
    }
#pragma unroll 1
    for (; n < N; n += 2)
        dst_put(dst_offset(b, m, n / 2), gated_result(ARGS, src_load(b, m, n), src_load(b, m, n + 1), b, m, n));
}

#define COLUMNS N
#if HAS_offsets
#define SHEETS 1
#endif
#include "gpu/generic/chunks.h"

kernel void glu(PARAMS) { process_own_chunks(ARGS); }
