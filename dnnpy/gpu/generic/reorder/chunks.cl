// Copies src to DST_AT, in the chunks of chunks.h. With HAS_RUNS, dst's columns lie side by side.

#include "_codegen/include/dequantize.h"

#if COPIES_BITS
#define converted(b, m, n) src_get(src_offset(b, m, n))
#define converted8(b, m, n) src_get8(b, m, n)
#else
#define converted(b, m, n) result(src_value(b, m, n), b, m, n)
#define converted8(b, m, n) result8(src_value8(b, m, n), b, m, n)
#endif

#define VECTOR_BYTES (dst_bits == 8 ? 8 : 16)
typedef dst_t8 AlignedRun __attribute__((aligned(VECTOR_BYTES)));

INLINE void process_chunk(PARAMS, idx b, idx m, idx n) {
    if (HAS_RUNS && n + 8 <= N) {
        global dst_t* to = dst_ptr + DST_AT(b, m, n);
        if ((size_t)to % VECTOR_BYTES == 0) *(global AlignedRun*)to = converted8(b, m, n);
        else vstore8(converted8(b, m, n), 0, to);
        return;
    }
    const idx end = min(n + 8, (idx)N);
#pragma unroll 1
    for (; n < end; n++) dst_put(DST_AT(b, m, n), converted(b, m, n));
}

#define COLUMNS N
#include "gpu/generic/chunks.h"

kernel void reorder_chunks(PARAMS) { process_own_chunks(ARGS); }
