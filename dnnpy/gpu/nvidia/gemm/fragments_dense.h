// A warp's sums when src is the A operand: WARP_M x WARP_N, as 16x8 fragments, N innermost.

#define CHUNK_M 16
#define CHUNK_N 64
#define CHUNKS (WARP_M * WARP_N / 1024)
// A warp's part is one fragment high, or one chunk wide.
#define CHUNK_STEP_M (WARP_M == 16 ? 0 : 16)
#define CHUNK_STEP_N (WARP_M == 16 ? 64 : 0)

// Writes and reads both touch every bank once.
INLINE int chunk_offset(int row, int column) {
    return row * 256 ^ column * 4 ^ row % 4 * 32 ^ column / 32 * 16;
}

INLINE void stage_chunk(local uchar* staging, const sum_t* sums, int chunk, int lane) {
    const int own = opaque(chunk_offset(lane / 4, lane % 4 * 2));
    UNROLL for (int i = 0; i < 16; i++) {
        const sum_t* two = sums + chunk * 32 + 2 * i;
        *(local uint2*)(staging + moved(own, chunk_offset(i % 2 * 8, i / 2 * 8))) =
            (uint2)(as_uint(two[0]), as_uint(two[1]));
    }
}
