// One warp's step of decode.cl: UNITS units of a strip, times 8 x OCTETS tokens.
//
// PIECE units share a scale and a zero point. Their sum is taken in f32 over exact integers, and
// scaled after. Weights are packed (packed.h), or 16-bit floats with K innermost.

#include "gpu/nvidia/ptx.h"
#if weights_bits < 16
#include "gpu/nvidia/gemm/packed.h"
#else
#define BLOCKS 4
#endif

#define STEP (32 * UNITS)
#define PIECES (UNITS / PIECE)
#define TOKENS (8 * OCTETS)
// A zero point that is not folded is multiplied by the sum of the activations.
#define SUMS_TOKENS (HAS_weights_zero_points && !FOLDS_ZERO)

typedef struct {
    uint4 cells[UNITS][BLOCKS];
    uint4 scales[PIECES], zeros[PIECES];
} Step;

// What a warp multiplies: from token m and column n, steps `first`, `first + TEAMS` and so on below `end`.
typedef struct {
    int b, m, n;
    uint first, end;
} Share;

INLINE void load_step(PARAMS, Step* step, Share share, uint index) {
    const int lane = get_local_id(0) % 32, k0 = index * STEP, n = share.n + lane / 4 * 4;
#if weights_bits < 16
    global const uint4* cells = (global const uint4*)weights_ptr + lane
        + weights_offset(share.b, 0, 0) / (128 / weights_bits)
        + (long)((uint)share.n / 32) * CEIL_DIV(K, 32) * (32 * BLOCKS) + (long)index * (UNITS * 32 * BLOCKS);
#endif
    UNROLL for (int u = 0; u < UNITS; u++) {
        UNROLL for (int i = 0; i < BLOCKS; i++) {
#if weights_bits < 16
            const bool exists = K % STEP == 0 || k0 + 32 * u < K;
            global const void* from = cells + (u * BLOCKS + i) * 32;
#else
            const int k = k0 + 32 * u + lane % 4 * 8;
            const bool exists = K % STEP == 0 || k < K;
            global const void* from = weights_ptr + weights_offset(share.b, k, min(n + i, N - 1));
#endif
            step->cells[u][i] = exists ? load_streaming(from) : (uint4)0;
        }
    }
    UNROLL for (int p = 0; p < PIECES; p++) {
        const int k = K % STEP ? min(k0 + p * PIECE * 32, K - 1) : k0 + p * PIECE * 32;
        step->scales[p] = weights_scales_quad(share.b, k, n);
        step->zeros[p] = weights_zero_points_quad(share.b, k, n);
    }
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

// sums[octet][2r + e] belongs to column 4g + r and token 2t + e.
INLINE void multiply_step(const Step* step, const uint4 tokens[UNITS][OCTETS], float sums[OCTETS][8]) {
    UNROLL for (int p = 0; p < PIECES; p++) {
        float token_sums[OCTETS][4] = {};
#if SUMS_TOKENS
        UNROLL for (int u = p * PIECE; u < (p + 1) * PIECE; u++)
            UNROLL for (int o = 0; o < OCTETS; o++) {
                mma(token_sums[o], (uint4)PAIR_ONE, tokens[u][o].x, tokens[u][o].y);
                mma(token_sums[o], (uint4)PAIR_ONE, tokens[u][o].z, tokens[u][o].w);
            }
#endif
        uint bias[4] = {};
#if weights_bits < 16
        UNROLL for (int r = 0; r < 4; r++)
            bias[r] = zero_bias(FOLDS_ZERO ? weights_zero_points_of_quad(step->zeros[p], r) : 0, r);
#endif
        float piece[OCTETS][8] = {};
        UNROLL for (int u = p * PIECE; u < (p + 1) * PIECE; u++)
            UNROLL for (int i = 0; i < 4; i++) {
                const uint4 a = fragment(step->cells[u], bias, i % 2, i / 2);
                UNROLL for (int o = 0; o < OCTETS; o++) {
                    const uint2 x = i / 2 ? tokens[u][o].hi : tokens[u][o].lo;
                    mma(piece[o] + i % 2 * 4, a, x.x, x.y);
                }
            }
        UNROLL for (int o = 0; o < OCTETS; o++)
            UNROLL for (int i = 0; i < 8; i++) {
                if (SUMS_TOKENS) {
                    const float zero = weights_zero_points_of_quad(step->zeros[p], i / 2);
                    piece[o][i] -= zero * token_sums[o][i % 2];
                }
                sums[o][i] += piece[o][i] * weights_scales_of_quad(step->scales[p], i / 2);
            }
    }
}
