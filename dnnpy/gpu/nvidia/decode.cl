// A gemm for few tokens, bound by reading the weights once. The weights go straight to registers.
//
//              STRIPS x 32 columns            A work-group owns STRIPS strips and 8 x OCTETS tokens.
//            +---------------------+          Its WARPS warps take turns along K, a step of UNITS
//    warp 0  |  UNITS x 32 rows    |          units each, and load their next step before they
//    warp 1  |                     |  K       multiply the present one.
//    ...     |                     |
//    warp 0  |                     |          PIECE units share a scale and a zero point. Their sum
//            +---------------------+          is taken in f32 over exact integers, and scaled after.
//
// A lane's tokens lie in half lines of the cache, and loading 16 of them so takes longer than loading
// the weights. With COPIES_TOKENS each warp copies whole lines to shared memory, a step ahead.
//
// Weights are packed (packed.h), or 16-bit floats with K innermost.

#include "gpu/nvidia/ptx.h"
#if weights_bits < 16
#include "gpu/nvidia/packed.h"
#else
#define BLOCKS 4
#endif

#define STEP (32 * UNITS)
#define STEPS CEIL_DIV(K, STEP)
#define PIECES (UNITS / PIECE)
#define TOKENS (8 * OCTETS)
#define COLUMNS (32 * STRIPS)
// A zero point that is not folded is multiplied by the sum of the activations.
#define SUMS_TOKENS (HAS_weights_zero_points && !FOLDS_ZERO)

typedef struct {
    uint4 cells[STRIPS][UNITS][BLOCKS];
    uint4 scales[STRIPS][PIECES], zeros[STRIPS][PIECES];
} Step;

INLINE void load_step(PARAMS, Step* step, int b, int k0, int n0, int lane) {
    UNROLL for (int s = 0; s < STRIPS; s++) {
        const int strip = N % COLUMNS ? min(n0 + 32 * s, (N - 1) / 32 * 32) : n0 + 32 * s;
        const int n = strip + lane / 4 * 4;
#if weights_bits < 16
        global const uint4* cells = (global const uint4*)weights_ptr + lane
            + weights_offset(b, 0, 0) / (128 / weights_bits)
            + ((long)(strip / 32) * CEIL_DIV(K, 32) + k0 / 32) * (32 * BLOCKS);
#endif
        UNROLL for (int u = 0; u < UNITS; u++) {
            UNROLL for (int i = 0; i < BLOCKS; i++) {
#if weights_bits < 16
                const bool exists = K % STEP == 0 || k0 + 32 * u < K;
                global const void* from = cells + (u * BLOCKS + i) * 32;
#else
                const int k = k0 + 32 * u + lane % 4 * 8;
                const bool exists = K % STEP == 0 || k < K;
                global const void* from = weights_ptr + weights_offset(b, k, min(n + i, N - 1));
#endif
                step->cells[s][u][i] = exists ? load_streaming(from) : (uint4)0;
            }
        }
        UNROLL for (int p = 0; p < PIECES; p++) {
            const int k = K % STEP ? min(k0 + p * PIECE * 32, K - 1) : k0 + p * PIECE * 32;
            step->scales[s][p] = weights_scales_quad(b, k, n);
            step->zeros[s][p] = weights_zero_points_quad(b, k, n);
        }
    }
}

INLINE uint4 load_tokens(PARAMS, int b, int m, int k) {
    if (K % STEP == 0 || k + 8 <= K) return as_uint4(src_get8(b, m, k));
    if (K % 8 == 0) return 0;
#define TAIL(i) (k + i < K ? src_get(src_offset(b, m, k + i)) : (ushort)0)
    return as_uint4((ushort8)(TAIL(0), TAIL(1), TAIL(2), TAIL(3), TAIL(4), TAIL(5), TAIL(6), TAIL(7)));
}

#define ROW_CELLS (STEP / 8)
// Two rows that are read together lie in different banks.
#define token_cell(row, cell) ((row) * STEP * 2 + ((cell) ^ (row) % 2 * 4) * 16)

// Rows beyond M keep what they held, which reaches only sums that are dropped.
INLINE void copy_tokens(PARAMS, local uchar* tokens, int b, int m0, int k0, int lane) {
    const int row = lane / ROW_CELLS, cell = lane % ROW_CELLS, k = k0 + 8 * cell;
    const bool exists = K % STEP == 0 || k < K;
    global const src_t* from = src_ptr + src_offset(b, m0 + row, exists ? k : 0);
    const uint to = shared_address(tokens) + token_cell(row, cell);
    UNROLL for (int i = 0; i < TOKENS; i += 32 / ROW_CELLS)
        if (m0 + row + i < M) copy_async(to + i * STEP * 2, from + src_offset(0, i, 0), exists ? 16 : 0);
    commit_copies();
}

// The A operand for columns 2 * tile and 2 * tile + 1 of a lane, and words 2 * step, 2 * step + 1.
INLINE uint4 fragment(const uint4 cells[BLOCKS], const uint bias[4], int tile, int step) {
    const int r = 2 * tile;
#if weights_bits < 16
    const uint2 first = step ? cells[0].hi : cells[0].lo;
    const uint2 last = step ? cells[BLOCKS - 1].hi : cells[BLOCKS - 1].lo;
    return (uint4)(unpack(first.x, last.x, r, bias[r]), unpack(first.x, last.x, r + 1, bias[r + 1]),
                   unpack(first.y, last.y, r, bias[r]), unpack(first.y, last.y, r + 1, bias[r + 1]));
#else
    const uint2 even = step ? cells[r].hi : cells[r].lo, odd = step ? cells[r + 1].hi : cells[r + 1].lo;
    return (uint4)(even.x, odd.x, even.y, odd.y);
#endif
}

// sums[strip][octet][2r + e] belongs to column 4g + r and token 2t + e.
INLINE void multiply_step(const Step* step, const uint4 tokens[UNITS][OCTETS],
                          float sums[STRIPS][OCTETS][8]) {
    UNROLL for (int p = 0; p < PIECES; p++) {
        float token_sums[OCTETS][4] = {};
#if SUMS_TOKENS
        UNROLL for (int u = p * PIECE; u < (p + 1) * PIECE; u++)
            UNROLL for (int o = 0; o < OCTETS; o++) {
                mma(token_sums[o], (uint4)PAIR_ONE, tokens[u][o].x, tokens[u][o].y);
                mma(token_sums[o], (uint4)PAIR_ONE, tokens[u][o].z, tokens[u][o].w);
            }
#endif
        UNROLL for (int s = 0; s < STRIPS; s++) {
            uint bias[4] = {};
#if weights_bits < 16
            UNROLL for (int r = 0; r < 4; r++)
                bias[r] = zero_bias(FOLDS_ZERO ? weights_zero_points_of_quad(step->zeros[s][p], r) : 0, r);
#endif
            float piece[OCTETS][8] = {};
            UNROLL for (int u = p * PIECE; u < (p + 1) * PIECE; u++)
                UNROLL for (int i = 0; i < 4; i++) {
                    const uint4 a = fragment(step->cells[s][u], bias, i % 2, i / 2);
                    UNROLL for (int o = 0; o < OCTETS; o++) {
                        const uint2 x = i / 2 ? tokens[u][o].hi : tokens[u][o].lo;
                        mma(piece[o] + i % 2 * 4, a, x.x, x.y);
                    }
                }
            UNROLL for (int o = 0; o < OCTETS; o++)
                UNROLL for (int i = 0; i < 8; i++) {
                    if (SUMS_TOKENS) {
                        const float zero = weights_zero_points_of_quad(step->zeros[s][p], i / 2);
                        piece[o][i] -= zero * token_sums[o][i % 2];
                    }
                    sums[s][o][i] += piece[o][i] * weights_scales_of_quad(step->scales[s][p], i / 2);
                }
        }
    }
}

kernel __attribute__((reqd_work_group_size(32 * WARPS, 1, 1))) void decode(PARAMS) {
    local union {
        float4 partial[TOKENS][COLUMNS / 4 + 1];
        uchar tokens[COPIES_TOKENS ? TOKENS * STEP * 2 : 1];
    } own[WARPS] __attribute__((aligned(128)));
    const int lane = get_local_id(0) % 32, warp = get_local_id(0) / 32;
    const uint tile = get_group_id(0), row = tile / CEIL_DIV(N, COLUMNS);
    const int n0 = tile % CEIL_DIV(N, COLUMNS) * COLUMNS;
    const int b = BATCH == 1 ? 0 : row / CEIL_DIV(M, TOKENS);
    const int m0 = (row - b * CEIL_DIV(M, TOKENS)) * TOKENS;

    float sums[STRIPS][OCTETS][8] = {};
    Step next;
    if (STEPS >= WARPS || warp < STEPS) {
        if (PREFETCHES) load_step(ARGS, &next, b, warp * STEP, n0, lane);
        if (COPIES_TOKENS) copy_tokens(ARGS, own[warp].tokens, b, m0, warp * STEP, lane);
    }
    NO_UNROLL for (int k0 = warp * STEP; k0 < K; k0 += WARPS * STEP) {
        if (!PREFETCHES) load_step(ARGS, &next, b, k0, n0, lane);
        const Step present = next;
        uint4 tokens[UNITS][OCTETS];
        if (COPIES_TOKENS) {
            wait_copies(0);
            sync_warp();
        }
        UNROLL for (int u = 0; u < UNITS; u++)
            UNROLL for (int o = 0; o < OCTETS; o++) {
                const int row = 8 * o + lane / 4, cell = 4 * u + lane % 4;
                tokens[u][o] = COPIES_TOKENS ? *(local uint4*)(own[warp].tokens + token_cell(row, cell))
                                             : load_tokens(ARGS, b, min(m0 + row, M - 1), k0 + 8 * cell);
            }
        if (COPIES_TOKENS) sync_warp();
        if (k0 + WARPS * STEP < K) {
            if (COPIES_TOKENS) copy_tokens(ARGS, own[warp].tokens, b, m0, k0 + WARPS * STEP, lane);
            if (PREFETCHES) load_step(ARGS, &next, b, k0 + WARPS * STEP, n0, lane);
        }
        multiply_step(&present, tokens, sums);
    }

    UNROLL for (int s = 0; s < STRIPS; s++)
        UNROLL for (int o = 0; o < OCTETS; o++)
            UNROLL for (int e = 0; e < 2; e++) {
                const float* sum = sums[s][o] + e;
                own[warp].partial[8 * o + lane % 4 * 2 + e][8 * s + lane / 4] =
                    (float4)(sum[0], sum[2], sum[4], sum[6]);
            }
    barrier(CLK_LOCAL_MEM_FENCE);
    NO_UNROLL for (int i = get_local_id(0); i < TOKENS * COLUMNS; i += 32 * WARPS) {
        const int m = m0 + i / COLUMNS, n = n0 + i % COLUMNS;
        if (m >= M || n >= N) continue;
        float sum = 0;
        UNROLL for (int w = 0; w < WARPS; w++) sum += ((local float*)own[w].partial[i / COLUMNS])[i % COLUMNS];
        store_result(sum * src_scales_load(b, m, 0), b, m, n);
    }
}
