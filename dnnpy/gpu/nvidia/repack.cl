// Copies an operand that the tensor-core kernels cannot read as it is into the scratchpad, with K
// innermost and aligned lines. A work-group moves 32 x 32 elements through local memory, so that
// both its reads and its writes run along memory.
//
// The operand has MATRICES matrices of LINES lines (M or N) by K. VALUE(b, line, k) is an element as
// it will be stored, in `copy_t`; READS_ALONG_K says which way the original lies.

#include "gpu/include/dequantize.h"

kernel __attribute__((reqd_work_group_size(256, 1, 1))) void repack(PARAMS) {
    local copy_t square[32][33];
    const uint across = CEIL_DIV(K, 32), down = CEIL_DIV(LINES, 32), group = get_group_id(0);
    const int k0 = group % across * 32, line0 = group / across % down * 32, b = group / across / down;
    const int fast = get_local_id(0) % 32;

#pragma unroll
    for (int i = 0; i < 4; i++) {
        const int slow = get_local_id(0) / 32 + 8 * i;
        const int line = READS_ALONG_K ? slow : fast, k = READS_ALONG_K ? fast : slow;
        square[line][k] = line0 + line < LINES && k0 + k < K ? VALUE(b, line0 + line, k0 + k) : 0;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const int line = get_local_id(0) / 32 + 8 * i;
        if (line0 + line < LINES && k0 + fast < LINE_LENGTH)
            ((global copy_t*)COPY)[((long)b * LINES + line0 + line) * LINE_LENGTH + k0 + fast] = square[line][fast];
    }
}
