// Passes a sum to another work-group of the launch, through one of the stream's zeroed words.
//
// The word itself shows that it has arrived, which saves the fence and the counter: over a microsecond.
// So a sum must never be sent as 0. Its sign is flipped, after -0 was made +0.

INLINE void publish_partial(global uint* box, float sum) {
    __asm__ volatile("st.relaxed.gpu.global.u32 [%0], %1;" :: "l"(box), "r"(as_uint(sum + 0.0f) ^ 1u << 31));
}

// 0 while a sum that is expected has not arrived.
INLINE uint peek_partial(global const uint* box, bool is_expected) {
    uint word = 1;
    __asm__ volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.relaxed.gpu.global.u32 %0, [%1]; }"
                     : "+r"(word) : "l"(box), "r"((uint)is_expected));
    return word;
}

// Leaves the box empty for the next launch.
INLINE float take_partial(global uint* box, uint word) {
    __asm__ volatile("st.relaxed.gpu.global.u32 [%0], 0;" :: "l"(box));
    return as_float(word ^ 1u << 31);
}
