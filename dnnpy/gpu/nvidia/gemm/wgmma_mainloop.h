// The main loop of wgmma.cl, for dense operands, or packed weights and 16-bit tokens.
//
// `multiply_stage` may return while its last wgmmas still run. `previous` is the empty barrier of the
// stage before, or 0, and is signalled once that stage has been read.

#if PACKED
#define OWN_UNITS (UNITS / SLICES)
// How many units are multiplied in one group of wgmmas. A stage needs two groups at least, since the
// registers of one are being read while the next is dequantized.
#define BURST (ROWS == 1 && OWN_UNITS >= 4 ? 2 : 1)

INLINE void multiply_stage(PARAMS, sum_t* sums, sum_t* unused, Ring ring, Work work, int warp, int step, uint previous) {
    const uint skipped = SLICES > 1 ? warp / 4 * OWN_UNITS : 0;
    const uint tokens = matrix_descriptor(stage_address(ring) + skipped * 64 * TILE_M);
    if (SLICES > 1) warp %= 4;
    barrier_wait(full_barrier(ring), ring.phase);
    uint8 words[OWN_UNITS], scales;
    UNROLL for (int u = 0; u < OWN_UNITS; u++) words[u] = load_unit(stage_address(ring) + A_BYTES + skipped * BLOCKS * 512, warp, u);
    UNROLL for (int first = 0; first < OWN_UNITS; first += BURST) {
        uint4 weights[BURST * 2 * ROWS];
        UNROLL for (int i = 0; i < BURST * 2 * ROWS; i++) {
            const int u = first + i / (2 * ROWS);
            const int k = 32 * first + 16 * (i / ROWS);
            if (i % ROWS == 0 && k % GROUP_K == 0) scales = load_scales(stage_scales(ring), 32 * skipped / GROUP_K + k / GROUP_K, warp);
            weights[i] = dequantize(words[u], scales, i % ROWS, i / ROWS % 2);
            // Finished before the fence, or the compiler serializes the wgmmas.
            __asm__ volatile("" :: "r"(weights[i].x), "r"(weights[i].y), "r"(weights[i].z), "r"(weights[i].w));
        }
        wgmma_fence();
        UNROLL for (int i = 0; i < BURST * 2 * ROWS; i++) {
            const int byte = first * 64 + i / ROWS * 32;
            wgmma(sums + i % ROWS * TILE_M / 2, weights[i], tokens + (byte / 128 * TILE_M * 128 + byte % 128) / 16, 1);
        }
        wgmma_commit();
        wgmma_wait(1);
        if (first == 0 && previous) signal(previous);
    }
}
#else
// Columns n .. n + WGMMA_N of the tile. Unless `adds`, it overwrites the sums.
INLINE void start_products(sum_t* sums, uint a, uint b, int n, bool adds) {
    wgmma_fence();
    UNROLL for (int i = 0; i < 4; i++)
        wgmma(sums, a + i * (A_TRANSPOSED ? 2048 : 32) / 16, b + (n * 128 + i * (B_TRANSPOSED ? 2048 : 32)) / 16,
              (uint)(adds || i));
    wgmma_commit();
}

INLINE float4 stage_factors(PARAMS, Work work, int warp, int step) {
#if SCALES_STAGES
    const int k = step * TILE_K, m = work.m + 16 * warp + get_local_id(0) % 32 / 4;
#define ROW_SCALE(m) src_scales_load(work.b, min(m, M - 1), k)
#define COLUMN_SCALE(n) weights_scales_load(work.b, k, min(n, N - 1))
    const float2 rows = (float2)(ROW_SCALE(m), ROW_SCALE(m + 8));
    return (float4)(rows * COLUMN_SCALE(work.n), rows * COLUMN_SCALE(work.n + 128));
#else
    return 1;
#endif
}

// The fp8 tensor cores keep about 14 bits of a sum. With PROMOTES they sum only one stage, in `part`,
// and f32 adds up the stages, times `factors`: for this lane's two rows, in each 128 columns.
INLINE void multiply_stage(PARAMS, sum_t* sums, sum_t* part, Ring ring, Work work, int warp, int step, uint previous) {
    const float4 factors = stage_factors(ARGS, work, warp, step);
    const uint a = matrix_descriptor(stage_address(ring) + warp / 4 * 64 * 128);
    const uint b = matrix_descriptor(stage_address(ring) + A_BYTES);
#if PROMOTES
    if (previous) signal(previous);
    barrier_wait(full_barrier(ring), ring.phase);
    UNROLL for (int n = 0; n < TILE_N; n += WGMMA_N) {
        start_products(part, a, b, n, false);
        wgmma_wait(0);
        pin(part, WGMMA_N / 2);
        UNROLL for (int i = 0; i < WGMMA_N / 2; i++) {
            const float2 rows = n < 128 ? factors.lo : factors.hi;
            sums[n / 2 + i] += part[i] * (i / 2 % 2 ? rows.y : rows.x);
        }
        pin(sums + n / 2, WGMMA_N / 2);
    }
#else
    barrier_wait(full_barrier(ring), ring.phase);
    if (src_has_gaps) fence_for_wgmma();
    start_products(sums, a, b, 0, true);
    wgmma_wait(1);
    if (previous) signal(previous);
#endif
}
#endif

INLINE void mainloop(PARAMS, sum_t* sums, Ring* ring, Work work, int warp) {
    product_t part[WGMMA_N / 2] = {};
    pin(sums, SUM_COUNT);
    uint previous = 0;
    int step = work.first_step;
    NO_UNROLL do {
        multiply_stage(ARGS, sums, part, *ring, work, warp, step, previous);
        previous = empty_barrier(*ring);
        advance(ring);
    } while (++step < work.end_step);
    wgmma_wait(0);
    pin(sums, SUM_COUNT);
    signal(previous);
#if PROMOTES
    // Otherwise the assembler moves every sum, in every stage, to where the epilogue wants it.
    UNROLL for (int i = 0; i < SUM_COUNT; i++) sums[i] += 0;
#endif
}
