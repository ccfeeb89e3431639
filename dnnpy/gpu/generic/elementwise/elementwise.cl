// dst = epilogue(x), where FORMULA is the statements that compute x from the sources.

#include "_codegen/include/eltwise.h"
#include "gpu/generic/elementwise/slopes.h"

INLINE void process_element(PARAMS, idx b, idx m, idx n) {
#define LOAD(view) view##_load(b, m, n)
    typedef real T;
    T x;
    FORMULA
    store_result(x, b, m, n);
#undef LOAD
}

#ifdef SPAN
INLINE void process_chunk(PARAMS, idx b, idx m, idx n) {
    if (N % 8 == 0 || n + 8 <= N) {
#define LOAD(view) view##_load8(b, m, n)
        typedef real8 T;
        T x;
        FORMULA
        store_result8(x, b, m, n);
#undef LOAD
        return;
    }
#pragma unroll 1
    for (; n < N; n++) process_element(ARGS, b, m, n);
}

#define COLUMNS N
#include "gpu/generic/chunks.h"

kernel void elementwise_vector(PARAMS) { process_own_chunks(ARGS); }
#else
kernel void elementwise_ref(PARAMS) {
    const long item = get_global_id(0);
    if (item < (long)BATCH * M * N) process_element(ARGS, item / N / M, item / N % M, item % N);
}
#endif
