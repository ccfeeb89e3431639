// The join of a split K: a partial sum passes to another work-group of the launch through a word of
// the stream's split-K workspace, which is zero between launches.
//
// The word itself shows that the sum has arrived, which saves a fence and a counter: over a
// microsecond. So a sum must never be sent as 0. Its sign is flipped, after -0 was made +0.
// The taker spins, so all splits of a tile must be resident at once.

#define FLOAT_SIGN 0x80000000u

INLINE void publish_partial(global uint* place, float sum) {
    __asm__ volatile("st.relaxed.gpu.global.u32 [%0], %1;" :: "l"(place), "r"(as_uint(sum + 0.0f) ^ FLOAT_SIGN));
}

// 0 while a sum that is expected has not arrived.
INLINE uint peek_partial(global const uint* place, bool is_expected) {
    uint word = FLOAT_SIGN;
    __asm__ volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.relaxed.gpu.global.u32 %0, [%1]; }"
                     : "+r"(word) : "l"(place), "r"((uint)is_expected));
    return word;
}

// Leaves the place zero for the next launch.
INLINE float take_partial(global uint* place, uint word) {
    __asm__ volatile("st.relaxed.gpu.global.u32 [%0], 0;" :: "l"(place));
    return as_float(word ^ FLOAT_SIGN);
}

// For a tile's many sums, which would take longer to clear than a fence does: they pass through the
// scratchpad, and only a word for each pair of splits through the workspace. When this returns, the
// warp can read what the same warp of every other split wrote before it.
#define MAX_SPLITS 8
INLINE void meet_splits(global uint* words, uint split, uint splits) {
    const uint other = get_local_id(0) % 32;
    sync_warp();
    if (other < splits && other != split) {
        global uint* own = words + split * MAX_SPLITS + other;
        __asm__ volatile("fence.acq_rel.gpu;" ::: "memory");
        publish_partial(words + other * MAX_SPLITS + split, 0);
        uint word;
        do __asm__ volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(word) : "l"(own) : "memory");
        while (!word);
        take_partial(own, word);
    }
    sync_warp();
}
