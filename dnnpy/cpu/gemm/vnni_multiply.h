// gemm_blocked's micro-kernels for packed operands: in vector registers, or in AMX's tiles.
// For integers a and w with zero points za and zw, the sum over a group is, exactly,
//
//   sum((a - za) * (w - zw)) = sum(a * w) - zw * sum(a) - za * sum(w - zw)

#include "cpu/gemm/vnni_pack.h"

// `volatile` keeps the sums in memory. The compiler would spill the dots to hold them in registers.
INLINE void add_group(volatile operands* sums, Dots dots, const BlockRow* row, const Panel* panel, int g, int v) {
    const GroupParameters* group = panel->groups + g;
#if PACKING == 4
    uints exact = bits_as(uints, widened(dots));  // The terms may wrap round, though their sum fits.
    if (HAS_WEIGHTS_ZEROS)
        exact -= bits_as(uints, INTEGER_ZEROS ? group->zeros[v] : (ints)WEIGHTS_BIAS) * (uint)row->totals[g];
    if (HAS_SRC_ZEROS) exact -= bits_as(uints, group->totals[v]) * (uint)row->zeros[g];
    const operands sum = convert_to(operands, bits_as(ints, exact));
#else
    const operands sum = dots;
#endif
#if INTEGER_OPERANDS
    *sums += sum;
#else
    floats total = *sums;
    if (HAS_OFFSETS) total += group->offsets[v] * row->scaled_totals[g];
    if (HAS_WEIGHTS_SCALES && HAS_SRC_SCALES) total += sum * group->scales[v] * row->scales[g];
    else if (HAS_WEIGHTS_SCALES) total += sum * group->scales[v];
    else total += HAS_SRC_SCALES ? sum * row->scales[g] : sum;
    *sums = total;
#endif
}

#define EACH_GROUP ROLLED for (long g = 0, word = 0; g < GROUPS && word < padded_words(depth); g++)
#define GROUP_END \
    (K % K_GROUP ? SMALLER(word + K_GROUP / PACKING, padded_words(depth)) : word + K_GROUP / PACKING)

#if AMX
INLINE void multiply(PARAMS, SumsRow* sums, int vector, const BlockRow* src, Panel* panel, int left, int depth, Ahead ahead) {
    Dots dots[HEIGHT][WIDTH];
    EACH_GROUP {
        const long end = GROUP_END;
        multiply_tiles(dots, src->words + word, sizeof(BlockRow), panel->slices[left / WIDTH] + word, end - word);
        word = end;
        _Pragma("unroll 4") for (int m = 0; m < HEIGHT; m++)
            UNROLLED for (int v = 0; v < WIDTH; v++)
                add_group(&sums[m].vectors[vector + v], dots[m][v], src + m, panel, g, left + v);
    }
}

#else
INLINE void multiply(PARAMS, SumsRow* sums, int vector, const BlockRow* src, Panel* panel, int left, int depth, Ahead ahead) {
    if (!IN_PLACE) EACH_REGISTER prefetch_to_level(&sums[m].vectors[vector + v], 1);
    EACH_GROUP {
        if (LOADS_AS_IT_GOES) load_parameters(ARGS, panel, g, K_GROUP);
        Dots dots[HEIGHT][WIDTH];
        EACH_REGISTER dots[m][v] = 0;
        ROLLED for (const long end = GROUP_END; word < end; word += STEP_WORDS) UNROLLED for (int j = 0; j < STEP_WORDS; j++) {
            request_rows(&ahead, PACKING);
            ints weights[WIDTH];
            UNROLLED for (int v = 0; v < WIDTH; v++) {
#if IN_PLACE
                Bytes bytes = panel->nibbles + 2L * PANEL * word + 4 * LANES * (left + v);
                if (j == 0 && v * LANES % 16 == 0) prefetch_to_level(bytes + 3072, 1);
                weights[v] = nibble_bytes(read_words(bytes), j);
#else
                weights[v] = panel->slices[left / WIDTH][word + j][v];
#endif
            }
            EACH_REGISTER dots[m][v] = add_dot(dots[m][v], (ints)src[m].words[word + j], weights[v]);
        }
        EACH_REGISTER add_group(&sums[m].vectors[vector + v], dots[m][v], src + m, panel, g, left + v);
    }
}
#endif
