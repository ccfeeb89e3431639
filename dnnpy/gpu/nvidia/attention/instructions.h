// The PTX instructions that attention needs beside those of ptx.h.

#include "gpu/nvidia/ptx.h"

// What is computed from it stays inside its loop, and takes no register outside.
INLINE uint fresh_thread(void) {
    uint id = get_local_id(0);
    __asm__ volatile("" : "+r"(id));
    return id % THREADS;
}

// The value that lane `lane ^ distance` holds.
INLINE float shuffle_xor(float x, int distance) {
    __asm__ volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, 0xffffffff;" : "+f"(x) : "r"(distance));
    return x;
}

// `high` with its lowest byte replaced by byte `index` of `word`.
#define insert_byte(high, word, index) permute(word, high, 0x7650 + (index))

#if CONVERTS_FP8
INLINE float4 convert_e4m3x4(uint word) {
    float x, y, z, w;
    __asm__("{ .reg .b16 a, b, c, d; .reg .b32 low, high; mov.b32 {a, b}, %4; "
            "cvt.rn.f16x2.e4m3x2 low, a; cvt.rn.f16x2.e4m3x2 high, b; "
            "mov.b32 {a, b}, low; mov.b32 {c, d}, high; "
            "cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; cvt.f32.f16 %2, c; cvt.f32.f16 %3, d; }"
            : "=f"(x), "=f"(y), "=f"(z), "=f"(w) : "r"(word));
    return (float4)(x, y, z, w);
}
#endif
