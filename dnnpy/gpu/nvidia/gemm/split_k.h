// The join of a split K: a partial sum passes to another work-group of the launch through a word of
// the stream's split-K workspace, which is zero between launches.
//
// The word itself shows that the sum has arrived, which saves a fence and a counter: over a
// microsecond. So a sum must never be sent as 0. Its top bit is flipped, after -0 was made +0; no
// integer sum reaches INT_MIN. The taker spins, so all splits of a tile must be resident at once.

#define TOP_BIT 0x80000000u

INLINE void publish_partial(global uint* place, float sum) {
    __asm__ volatile("st.relaxed.gpu.global.u32 [%0], %1;" :: "l"(place), "r"(as_uint(sum + 0.0f) ^ TOP_BIT));
}

// 0 while a sum that is expected has not arrived. One that is not expected reads as a sum of 0.
INLINE uint peek_partial(global const uint* place, bool is_expected) {
    uint word = TOP_BIT;
    __asm__ volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.relaxed.gpu.global.u32 %0, [%1]; }"
                     : "+r"(word) : "l"(place), "r"((uint)is_expected));
    return word;
}

// Leaves the place zero for the next launch.
INLINE float take_partial(global uint* place, uint word) {
    __asm__ volatile("st.relaxed.gpu.global.u32 [%0], 0;" :: "l"(place));
    return as_float(word ^ TOP_BIT);
}

// The same, four sums at a time.

INLINE void store_words(global uint4* place, uint4 words, bool is_wanted) {
    __asm__ volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4}; }"
                     :: "l"(place), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"((uint)is_wanted));
}

INLINE void publish_partial4(global uint4* place, sum_t4 sums, bool is_expected) {
    store_words(place, as_uint4(sums + (sum_t)0) ^ TOP_BIT, is_expected);
}

INLINE uint4 peek_partial4(global const uint4* place, bool is_expected) {
    uint x = TOP_BIT, y = TOP_BIT, z = TOP_BIT, w = TOP_BIT;
    __asm__ volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
                     : "+r"(x), "+r"(y), "+r"(z), "+r"(w) : "l"(place), "r"((uint)is_expected));
    return (uint4)(x, y, z, w);
}

INLINE sum_t4 take_partial4(global uint4* place, uint4 words) {
    store_words(place, 0, true);
    return as_sum_t4(words ^ TOP_BIT);
}
