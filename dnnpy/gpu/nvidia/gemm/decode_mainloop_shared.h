// The main loop of decode.cl in which a slice shares its tokens, and all loads run a step ahead.
//
// Loaded directly, a lane's tokens lie in half lines of the cache, and 16 of them take longer than the
// weights. Here a slice copies whole lines to shared memory, once for all its strips.

#define ROW_CELLS (STEP / 8)
// Two rows that are read together lie in different banks.
#define token_place(row, cell) ((row) * STEP * 2 + ((cell) ^ (row) % 2 * 4 % ROW_CELLS) * 16)
#define COPY_BYTES (TOKENS * STEP * 2)
#define SLICE_BYTES (2 * COPY_BYTES)

// Rows beyond M keep what they held, which reaches only sums that are dropped.
INLINE void copy_tokens(PARAMS, local uchar* copy, Work work, uint index) {
    const int row = get_local_id(0) % COLUMNS / ROW_CELLS, cell = get_local_id(0) % ROW_CELLS;
    const int k = index * STEP + 8 * cell;
    const bool exists = K % STEP == 0 || k < K;
    global const src_t* from = src_ptr + src_offset(work.b, work.m + row, exists ? k : 0);
    const uint to = shared_address(copy) + token_place(row, cell);
    UNROLL for (int i = 0; i < TOKENS; i += COLUMNS / ROW_CELLS)
        if (row + i < min(TOKENS, M - work.m))
            copy_async(to + i * STEP * 2, from + src_offset(0, i, 0), exists ? 16 : 0);
    commit_copies();
}

INLINE void read_tokens(uint4 tokens[UNITS][FRAGMENTS], local const uchar* copy) {
    const int g = get_local_id(0) % 32 / 4, t = get_local_id(0) % 4;
    UNROLL for (int u = 0; u < UNITS; u++)
        UNROLL for (int o = 0; o < FRAGMENTS; o++)
            tokens[u][o] = *(local const uint4*)(copy + token_place(8 * o + g, 4 * u + t));
}

INLINE void sync_slice(void) {
    if (STRIPS == 1) sync_warp();
    else __asm__ volatile("bar.sync %0, %1;" :: "r"((uint)(1 + get_local_id(0) / COLUMNS)), "n"(COLUMNS) : "memory");
}

// Moves a step that has arrived out of the way of the next. The compiler would put plain moves anywhere
// in the step before, and wait for memory there. So these multiply by a 1 that it cannot know.
INLINE uint take_word(uint word, uint one) {
    __asm__ volatile("mul.lo.u32 %0, %0, %1;" : "+r"(word) : "r"(one));
    return word;
}
#define take_first(v, count, i) ((i) < (count) ? take_word((v).s##i, one) : 0)
#define take_words(v, count) \
    (uint4)(take_first(v, count, 0), take_first(v, count, 1), take_first(v, count, 2), take_first(v, count, 3))

INLINE Step take_step(const Step* arrived, uint one) {
    Step step;
    UNROLL for (int u = 0; u < UNITS; u++)
        UNROLL for (int i = 0; i < BLOCKS; i++) step.cells[u][i] = take_words(arrived->cells[u][i], 4);
#define TAKE(name) step.quads[p].name = take_words(arrived->quads[p].name, weights_##name##_quad_words)
    UNROLL for (int p = 0; p < STEP_QUADS; p++) {
        TAKE(scales), TAKE(zero_points), TAKE(mins);
        if (!p || !SUPERS_LAST) TAKE(super_scales), TAKE(super_mins);
    }
    share_supers(&step);
    return step;
}

INLINE void mainloop(PARAMS, float sums[FRAGMENTS][8], Work work, local uchar* copies) {
    if (STEPS / SPLITS < SLICES && work.first >= work.end) return;
    Step next;
    copy_tokens(ARGS, copies, work, work.first);
    load_step(ARGS, &next, work, work.first);
    uint index = work.first, copy = 0;
    NO_UNROLL do {
        wait_copies(0);
        sync_slice();
        const Step step = take_step(&next, min(M, 1));
        index += SLICES;
        if (index < work.end) {
            copy_tokens(ARGS, copies + (copy ^ COPY_BYTES), work, index);
            load_step(ARGS, &next, work, index);
        }
        uint4 tokens[UNITS][FRAGMENTS];
        read_tokens(tokens, copies + copy);
        multiply_step(&step, work, tokens, sums);
        copy ^= COPY_BYTES;
    } while (index < work.end);
    // The sums will overwrite the copies.
    sync_slice();
}
