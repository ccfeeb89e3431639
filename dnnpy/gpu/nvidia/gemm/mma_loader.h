// The loader of mma.cl. A stage is copied in cells of 16 bytes, a part of them during each slice.
//
// Operands A (src) and B (weights) are lines of bytes, X_LINE_BYTES apart, with K along the line
// unless X_TRANSPOSED. A transposed operand is staged in panels, each 128 bytes of TILE_K lines.
// Beyond K, cells become zeros. Beyond M and N they keep what they held, which reaches only sums that
// are dropped.
//
// With VIA_REGISTERS there is no cp.async: `start_copies` loads, and `finish_copies` stores once the slice
// is multiplied.

typedef struct {
    uint place;  // in the operand's part of the stage
    global const uchar* from;
    int size;
    bool is_needed;
} Cell;

#define cells_of(bytes) CEIL_DIV(bytes, 16 * THREADS)
#define A_CELLS cells_of(A_BYTES)
#define CELLS (A_CELLS + cells_of(B_BYTES))
#define PART_CELLS CEIL_DIV(CELLS, SLICES)

// The thread's cell number i, among `lines` lines of `width` bytes: its line, its byte, and its place.
INLINE int3 locate_cell(int i, int lines, int width, int panel_width) {
    const int across = width / 16, byte = get_local_id(0) % across * 16;
    const int own = get_local_id(0) / across, later = i * (THREADS / across);
    const int place = (byte / panel_width * lines + own) * panel_width + byte % panel_width;
    const bool keeps_swizzle = later * panel_width % 1024 == 0;
    return (int3)(own + later, byte, keeps_swizzle ? swizzled(place) + later * panel_width : swizzled(place + later * panel_width));
}

// Of `tile` of the operand's `extent` rows or columns, from `first`, at depth k.
INLINE Cell dense_cell(PARAMS, int i, global const uchar* matrix, long line_bytes, bool transposed,
                       int tile, int first, int extent, int k) {
    const bool is_whole = K % TILE_K == 0;
    if (transposed) {
        const int3 at = locate_cell(i, TILE_K, tile * 2, min(tile * 2, 128));
        const int left = min(extent - first, tile) * 2 - at.y, size = extent % 8 ? min(left, 16) : 16;
        return (Cell){at.z, matrix + first * 2L + at.y + at.x * line_bytes + k * line_bytes,
                      is_whole || at.x < K - k ? size : 0, left > 0 && (tile * K_BYTES >= 16 * THREADS || at.x < TILE_K)};
    }
    const int3 at = locate_cell(i, tile, K_BYTES, K_BYTES);
    const int left = min(K - k, TILE_K) * ELEMENT_BYTES - at.y;
    // Apart from the first cell's line, so that all cells share one address in registers.
    const int own = locate_cell(0, tile, K_BYTES, K_BYTES).x;
    return (Cell){at.z, matrix + first * line_bytes + at.y + own * line_bytes + (long)k * ELEMENT_BYTES + (at.x - own) * line_bytes,
                  is_whole ? 16 : clamp(left, 0, 16), at.x < min(extent - first, tile)};
}

INLINE Cell weights_cell(PARAMS, int i, Work work, int step) {
    global const uchar* weights = B_POINTER + B_MATRIX_BYTES(work.b);
#if PACKED
    const long strip_bytes = CEIL_DIV(K, 32) * 512L * BLOCKS, start = (long)step * STRIP_BYTES;
    const int unit = (i * THREADS + get_local_id(0)) * 16, strip = unit / STRIP_BYTES, byte = unit % STRIP_BYTES;
    return (Cell){swizzled(unit), weights + (work.n / 32 + strip) * strip_bytes + byte + start,
                  K % TILE_K == 0 || start + byte < strip_bytes ? 16 : 0, N % TILE_N == 0 || work.n + 32 * strip < N};
#else
    return dense_cell(ARGS, i, weights, B_LINE_BYTES, B_TRANSPOSED, TILE_N, work.n, N, step * TILE_K);
#endif
}

#if src_has_gaps
#include "_codegen/include/patches.h"

typedef struct { Patch patches[A_CELLS]; } Rows;
#define src_place(i) locate_cell(i, TILE_M, K_BYTES, K_BYTES)
#define src_column(step) ((step) * TILE_K + src_place(0).y / ELEMENT_BYTES)

INLINE Rows find_rows(PARAMS, Work work) {
    Rows rows;
    UNROLL for (int i = 0; i < A_CELLS; i++) rows.patches[i] = patch_at(ARGS, work.m + src_place(i).x);
    return rows;
}

INLINE Cell src_cell(PARAMS, int i, const Rows* rows, Work work, int step) {
    const Tap tap = tap_at(ARGS, work.b, src_column(step));
    return (Cell){src_place(i).z, (global const uchar*)(src_ptr + patch_offset(work.b, rows->patches[i], tap)),
                  patch_has(work.b, rows->patches[i], tap) ? 16 : 0, true};
}
#else
typedef char Rows;
#define find_rows(params, work) 0

INLINE Cell src_cell(PARAMS, int i, const Rows* rows, Work work, int step) {
    return dense_cell(ARGS, i, A_POINTER + A_MATRIX_BYTES(work.b), A_LINE_BYTES, A_TRANSPOSED, TILE_M, work.m, M,
                      step * TILE_K);
}
#endif

INLINE uint4 load_cell(global const uchar* from, int size) {
    if (size == 16) return *(global const uint4*)from;
    ulong2 halves = 0;
    NO_UNROLL for (int i = size - 1; i >= 0; i--) halves = (ulong2)(halves.x << 8 | from[i], halves.y << 8 | halves.x >> 56);
    return as_uint4(halves);
}

typedef struct {
    uint4 words[PART_CELLS];
    uint addresses[PART_CELLS];
} Copies;

#define EACH_CELL_OF(part) UNROLL for (int j = 0; j < PART_CELLS; j++) if (j * SLICES + (part) < CELLS)

INLINE Copies start_copies(PARAMS, uint stage, const Rows* rows, Work work, int step, int part) {
    Copies copies;
    EACH_CELL_OF(part) {
        const int i = j * SLICES + part;
        const Cell cell = i < A_CELLS ? src_cell(ARGS, i, rows, work, step) : weights_cell(ARGS, i - A_CELLS, work, step);
        const bool is_needed = cell.is_needed && step < work.end_step;
        copies.addresses[j] = stage + (i < A_CELLS ? 0 : A_BYTES) + cell.place;
#if VIA_REGISTERS
        copies.words[j] = load_cell(cell.from, is_needed ? cell.size : 0);
#else
        copy_async_if(is_needed, copies.addresses[j], cell.from, cell.size);
#endif
    }
    return copies;
}

INLINE void finish_copies(const Copies* copies, int part) {
#if VIA_REGISTERS
    EACH_CELL_OF(part) *(local uint4*)(size_t)copies->addresses[j] = copies->words[j];
#else
    if (part == SLICES - 1) commit_copies();
#endif
}

// Until the oldest stage that is on its way has arrived.
INLINE void await_stage(void) {
#if !VIA_REGISTERS
    wait_copies(STAGES - 2);
#endif
    barrier(CLK_LOCAL_MEM_FENCE);
}
