// The join of a split K: a partial sum passes to another work-group of the launch through a word of
// the stream's split-K workspace, which is zero between launches.
//
// The word itself shows that the sum has arrived, which saves a fence and a counter: over a
// microsecond. So a sum must never be sent as 0. Its sign is flipped, after -0 was made +0.
// The taker spins. It is the split with the highest number, which starts last, and the others never wait.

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
// scratchpad, and the splits meet at one word of the workspace. Each then adds up a share.
//
// On a GPU that others use too, some splits may not start until these have left. So one that has waited
// too long leaves its share to the last to arrive.
#define DEPARTURES 0xffu
#define ARRIVAL 0x100u
#define arrivals(word) ((word) / ARRIVAL % 256)
#define abandoned_by(split) (0x10000u << (split))
#ifndef PATIENCE
#define PATIENCE 256  // In reads of the word, each about half a microsecond.
#endif

// One lane does it, and all get what it found. A branch on the lane would make the assembler doubt that the
// warp stays converged, and check that in the main loop.
#define FOR_WARP(name, instruction)                                                                          \
    INLINE uint name(global uint* place, uint x, uint y) {                                                   \
        uint found = 0;                                                                                      \
        __asm__ volatile("{ .reg .pred p; setp.eq.u32 p, %4, 0; @p " instruction "; }" : "+r"(found)         \
                         : "l"(place), "r"(x), "r"(y), "r"((uint)get_local_id(0) % 32) : "memory");          \
        return uniform(found);                                                                               \
    }
FOR_WARP(add_and_fence, "atom.acq_rel.gpu.global.add.u32 %0, [%1], %2")
FOR_WARP(compare_and_swap, "atom.relaxed.gpu.global.cas.b32 %0, [%1], %2, %3")
FOR_WARP(load_acquire, "ld.acquire.gpu.global.u32 %0, [%1]")

// Returns a bit for each share that the warp must finish. If there are any, it can read what the same
// warp of every split wrote before it came here.
INLINE uint meet_splits(global uint* place, uint split, uint splits) {
    sync_warp();
    uint word = add_and_fence(place, ARRIVAL, 0) + ARRIVAL;
    const uint shares = 1 << split | (arrivals(word) == splits ? word / abandoned_by(0) : 0);
    for (uint reads = 0; arrivals(word) < splits; reads++) {
        if (reads >= PATIENCE && compare_and_swap(place, word, word + abandoned_by(split) + 1) == word) return 0;
        word = load_acquire(place, 0, 0);
    }
    // It counts the departure, and the last one wraps the word round to zero. Nothing waits for it.
    __asm__ volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; @p red.relaxed.gpu.global.inc.u32 [%0], %1; }"
                     :: "l"(place), "r"((word & ~DEPARTURES) + splits - 1), "r"((uint)get_local_id(0) % 32) : "memory");
    sync_warp();
    return shares;
}
