// How kernels finish: the epilogue, the conversion to dst's type, and the store.

#define result(x, b, m, n) dst_encode(epilogue(ARGS, x, b, m, n))
#define result8(x, b, m, n) dst_encode8(epilogue8(ARGS, x, b, m, n))
#define store_result(x, b, m, n) dst_put(dst_offset(b, m, n), result(x, b, m, n))
// For n a multiple of 8, and n + 8 <= N.
#define store_result8(x, b, m, n) dst_put8(b, m, n, result8(x, b, m, n))

// The same for n < N only: it stores the columns that exist.
INLINE void store_result_upto8(PARAMS, real8 x, idx b, idx m, idx n) {
    if (N % 8 == 0 || n + 8 <= N) {
        store_result8(x, b, m, n);
        return;
    }
#pragma unroll 1
    for (; n < N; n++, x = x.s12345670) store_result(x.s0, b, m, n);
}
