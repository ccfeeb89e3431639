// A warp's sums when src is the A operand: WARP_M x WARP_N, as 16x8 fragments, N innermost.

#define CHUNK_M 16
#define SHARERS 1
#define RUNS (WARP_M * WARP_N / 256)
// A warp's part is one fragment high, or one chunk wide.
#define CHUNK_STEP_M (WARP_M == 16 ? 0 : 16)
#define CHUNK_STEP_N (WARP_M == 16 ? 64 : 0)

#define STAGED_ROWS_APART 1

INLINE void stage_chunk(local uchar* staging, const sum_t* sums, int chunk, uint warp, int lane, bool rounds) {
    const int own = opaque(staged_offset(lane / 4, lane % 4 * 2, rounds));
    UNROLL for (int i = 0; i < 16; i++) {
        const sum_t* two = sums + chunk * 32 + 2 * i;
        stage_two(staging + moved(own, staged_offset(i % 2 * 8, i / 2 * 8, rounds)), two[0], two[1], rounds);
    }
}
