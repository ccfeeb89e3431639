// Copies an operand that the gemm cannot read as it is. Work-items follow the order of the copy.

#include "gpu/intel/gemm/xmx_packed.h"

#if HAS_src
// Eight elements each, converted to A's type, which holds them exactly. Spare rows repeat the last.
kernel void pack_src(PARAMS) {
    const ulong item = get_global_id(0);
    if (item >= ITEMS) return;
    const uint chunks = FRAGMENT_K / 8, along_k = PADDED_K / FRAGMENT_K, down = CEIL_DIV(M, FRAGMENT_ROWS);
    const ulong fragment = item / (chunks * FRAGMENT_ROWS);
    const uidx line = fragment / along_k;
    const idx k = fragment % along_k * FRAGMENT_K + item % chunks * 8, b = line / down;
    const idx m = min((idx)(line % down * FRAGMENT_ROWS + item / chunks % FRAGMENT_ROWS), M - 1);

    src_t8 raw = 0;
    if (k + 8 <= K)
        raw = src_get8(b, m, k);
    else
        UNROLLED for (int i = 0; i < 8; i++)
            if (k + i < K) raw[i] = src_get(src_offset(b, m, k + i));
#if src_type == A_TYPE
    ((global src_t8*)src_copy_ptr)[item] = raw;
#elif SUMS_INTEGERS
    ((global char8*)src_copy_ptr)[item] = convert_char8(src_decode8(raw));
#else
    ((global uint4*)src_copy_ptr)[item] = rounded_pairs(src_decode8(raw));
#endif
}
#else
// One word each, with the codes as they are. Spare columns repeat the last.
kernel void pack_weights(PARAMS) {
    const ulong item = get_global_id(0);
    if (item >= ITEMS) return;
    const uint along_k = PADDED_K / PER_WORD, across = CEIL_DIV(N, LANES);
    const uidx panel = item / LANES / along_k;
    const idx first = item / LANES % along_k * PER_WORD, b = panel / across;
    const idx n = min((idx)(panel % across * LANES + item % LANES), (idx)N - 1);

    uint word = 0;
    UNROLLED for (int i = 0; i < PER_WORD; i++) {
        const idx k = first + i % REGISTERS * FIELDS + i / REGISTERS;
        if (k < K) word |= (weights_get(weights_offset(b, k, n)) & CODE_MASK) << i * weights_bits;
    }
    weights_copy_ptr[item] = word;
}
#endif
