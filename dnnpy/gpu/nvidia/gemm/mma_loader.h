// The loader of mma.cl: `copy_stage` starts the copies of one stage, from global to shared memory.
//
// Operands A (src) and B (weights) are lines of bytes, X_LINE_BYTES apart, with K along the line
// unless X_TRANSPOSED. A transposed operand is staged in panels, each 128 bytes of TILE_K lines.

// Stages `lines` lines of `width` bytes, from `from`. Of those, `real_lines` and `real_width` exist;
// the rest become zeros.
INLINE void copy_lines(uint to, global const uchar* from, long line_bytes, int lines, int width,
                       int real_lines, int real_width, int panel_width) {
    const int across = width / 16, byte = get_local_id(0) % across * 16;
    const int size = clamp(real_width - byte, 0, 16);
    UNROLL for (int first = 0; first < lines; first += 128 / across) {
        const int line = first + get_local_id(0) / across;
        const int place = (byte / panel_width * lines + line) * panel_width + byte % panel_width;
        if (lines * across % 128 == 0 || line < lines)
            copy_async(to + swizzled(place), from + line * line_bytes + byte, line < real_lines ? size : 0);
    }
}

// `tile` of the operand's `extent` rows or columns, from `first`, at depth k.
INLINE void copy_dense(PARAMS, uint to, global const uchar* matrix, long line_bytes, bool transposed,
                       int tile, int first, int extent, int k) {
    if (transposed)
        copy_lines(to, matrix + k * line_bytes + first * 2L, line_bytes, TILE_K, tile * 2,
                   K - k, min(extent - first, tile) * 2, min(tile * 2, 128));
    else
        copy_lines(to, matrix + first * line_bytes + (long)k * ELEMENT_BYTES, line_bytes, tile, K_BYTES,
                   extent - first, min(K - k, TILE_K) * ELEMENT_BYTES, K_BYTES);
}

INLINE void copy_src(PARAMS, uint to, Work work, int step) {
#if src_has_gaps  // A convolution: each 16 bytes of a patch have an address of their own, or are padding.
    const int across = K_BYTES / 16, byte = get_local_id(0) % across * 16, k = step * TILE_K + byte / ELEMENT_BYTES;
    UNROLL for (int first = 0; first < TILE_M; first += 128 / across) {
        const int line = first + get_local_id(0) / across;
        const long offset = work.m + line < M && k < K ? src_offset(work.b, work.m + line, k) : -1;
        copy_async(to + swizzled(line * K_BYTES + byte), src_ptr + max(offset, 0L), offset < 0 ? 0 : 16);
    }
#else
    copy_dense(ARGS, to, A_POINTER + A_MATRIX_BYTES(work.b), A_LINE_BYTES, A_TRANSPOSED, TILE_M, work.m, M,
               step * TILE_K);
#endif
}

INLINE void copy_weights(PARAMS, uint to, Work work, int step) {
    const int k = step * TILE_K;
    global const uchar* weights = B_POINTER + B_MATRIX_BYTES(work.b);
#if PACKED
    const long strip_bytes = CEIL_DIV(K, 32) * 512L * BLOCKS;
    copy_lines(to, weights + work.n / 32 * strip_bytes + (long)step * STRIP_BYTES, strip_bytes,
               WARPS, STRIP_BYTES, CEIL_DIV(N - work.n, 32),
               CEIL_DIV(min(K - k, TILE_K), 32) * 512 * BLOCKS, STRIP_BYTES);
#else
    copy_dense(ARGS, to, weights, B_LINE_BYTES, B_TRANSPOSED, TILE_N, work.n, N, k);
#endif
}

INLINE void copy_stage(PARAMS, uint stage, Work work, int step) {
    if (step < work.end_step) {
        copy_src(ARGS, stage, work, step);
        copy_weights(ARGS, stage + A_BYTES, work, step);
    }
    commit_copies();
}
