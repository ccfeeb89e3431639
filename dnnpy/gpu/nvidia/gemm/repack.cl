// Copies an operand that the tensor-core kernels cannot read as it is into the scratchpad, with K
// innermost and aligned lines. A work-group moves 64 x 64 elements, in runs of 8. Unless the original
// has K innermost too (READS_ALONG_K), they turn in local memory, so that both reads and writes run
// along memory.
//
// The operand has LINES lines (M or N) by K. VALUE(b, line, k) is an element as it will be stored, in
// `copy_t`. RUN(b, line, k), where it is defined, is 8 of them as the original lies, in one load.

#include "_codegen/include/dequantize.h"

#define UNROLL _Pragma("unroll")

INLINE copy_t8 read_run(PARAMS, int b, int line, int k) {
#ifdef RUN
    if (line + (READS_ALONG_K ? 0 : 7) < LINES && k + (READS_ALONG_K ? 7 : 0) < K) return RUN(b, line, k);
#endif
#define ELEMENT(line, k) (copy_t)(line < LINES && k < K ? VALUE(b, line, k) : 0)
#define LANE(i) (READS_ALONG_K ? ELEMENT(line, k + i) : ELEMENT(line + i, k))
    return (copy_t8)(LANE(0), LANE(1), LANE(2), LANE(3), LANE(4), LANE(5), LANE(6), LANE(7));
}

kernel __attribute__((reqd_work_group_size(256, 1, 1))) void repack(PARAMS) {
    const uint across = CEIL_DIV(K, 64), down = CEIL_DIV(LINES, 64), group = get_group_id(0);
    const int k0 = group % across * 64, line0 = group / across % down * 64, b = group / across / down;
    const int fast = get_local_id(0) % 8 * 8, slow = get_local_id(0) / 8;

    copy_t8 runs[2];
    UNROLL for (int i = 0; i < 2; i++)
        runs[i] = READS_ALONG_K ? read_run(ARGS, b, line0 + slow + 32 * i, k0 + fast)
                                : read_run(ARGS, b, line0 + fast, k0 + slow + 32 * i);
#if !READS_ALONG_K
    // Each 8 lines start one run further on, which spreads a column over the banks.
    local copy_t8 square[64][8];
    UNROLL for (int i = 0; i < 2; i++)
        UNROLL for (int j = 0; j < 8; j++, runs[i] = runs[i].s12345670)
            ((local copy_t*)square[fast + j])[(slow + 32 * i + fast) % 64] = runs[i].s0;
    barrier(CLK_LOCAL_MEM_FENCE);
    UNROLL for (int i = 0; i < 2; i++)
        runs[i] = square[slow + 32 * i][(fast / 8 + slow / 8 + 4 * i) % 8];
#endif
    UNROLL for (int i = 0; i < 2; i++) {
        const int line = line0 + slow + 32 * i;
        if (line < LINES && k0 + fast < LINE_LENGTH)
            ((global copy_t8*)COPY)[(((long)b * LINES + line) * LINE_LENGTH + k0 + fast) / 8] = runs[i];
    }
}
