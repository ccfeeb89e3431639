// Concat for GPUs: a work-item fills one aligned vector of dst.
//
// Wherever a source starts, every access is a whole aligned vector. The two that hold the wanted
// elements are shifted into place in registers, and merged with those of the source before:
//
//     source     |. . . a b c d e|f g h . . . . .|       low, high
//     dst              |a b c d e f g h|                 shifted by 3
//
//   WIDTH          elements in a vector: 4 to 16 bytes of the source, and of dst
//   DST_ALIGNED    whether every row and block of dst starts on a vector
//   WHOLE_VECTORS  whether the sources do too, so that nothing is shifted or merged

#include "_codegen/include/lines.h"

#define SRC_WORDS (WIDTH * source_bits / 32)
#define DST_WORDS (WIDTH * dst_bits / 32)
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

typedef union { src_access whole; uint words[SRC_WORDS]; source_t lanes[WIDTH]; } SrcVector;
typedef union { dst_access whole; uint words[DST_WORDS]; dst_t lanes[WIDTH]; } DstVector;

INLINE SrcVector load(const Source source, offset_t offset) {
    SrcVector vector;
    vector.whole = *(global const src_access*)(source_ptr(source) + offset);
    return vector;
}

// Lanes `shift` and up of `low`, and then those of `high`. With `?:` they would leave the registers.
INLINE SrcVector shifted(const SrcVector low, const SrcVector high, int shift) {
    const int bits = shift * source_bits;
    uint words[2 * SRC_WORDS];
    UNROLLED(i, SRC_WORDS) words[i] = low.words[i], words[SRC_WORDS + i] = high.words[i];
#if SRC_WORDS == 4
    UNROLLED(i, 6) words[i] = select(words[i], words[i + 2], bits & 64);
#endif
#if SRC_WORDS >= 2
    UNROLLED(i, SRC_WORDS + 1) words[i] = select(words[i], words[i + 1], bits & 32);
#endif
    SrcVector vector;
    UNROLLED(i, SRC_WORDS) vector.words[i] = upsample(words[i + 1], words[i]) >> (bits & 31);
    return vector;
}

// The bits of word `word` that belong to lanes `lane` and up.
INLINE uint mask_from(int lane, int word) {
    return (uint)(~0UL << clamp(lane * dst_bits - word * 32, 0, 32));
}

INLINE DstVector as_dst(PARAMS, const Source source, const SrcVector raw) {
    DstVector vector;
#if COPIES_BITS
    vector.whole = raw.whole;
#else
    UNROLLED(i, WIDTH) vector.lanes[i] = converted(source, raw.lanes[i]);
#endif
    return vector;
}

kernel void concat_vectors(PARAMS) {
    if (get_global_id(0) >= (size_t)ITEMS) return;
    DECLARE_INDICES(get_global_id(0))
    const offset_t start = SEGMENT_START, start_offset = dst_at(start);
    const int phase = (DST_ALIGNED ? start : dst_first + start_offset) & (WIDTH - 1);
    const offset_t lane0 = start - phase + column * WIDTH;
    const offset_t from = max(lane0, start), to = min(lane0 + WIDTH, SEGMENT_END);
    if (from >= to || ROWS_LEFT <= 0) return;
    global dst_t* const target = dst_ptr + (start_offset + (lane0 - start));
    const offset_t data_end = min(to, END);

    DstVector vector;
    vector.whole = 0;
#if WHOLE_VECTORS
    if (from < data_end) {
        const Source source = source_at(ARGS, from);
        vector = as_dst(ARGS, source, load(source, src_at(from)));
    }
#else
    bool leaves_source = false;
#pragma unroll 1
    for (offset_t position = from; position < data_end;) {
        const Source source = source_at(ARGS, position);
        const offset_t end = min(data_end, source.end);
        const offset_t first = src_at(position), last = src_at(end - 1);
        const int lane = position - lane0, src_lane = (source.first + first) & (WIDTH - 1);
        const offset_t low = first - src_lane, high = last - ((source.first + last) & (WIDTH - 1));
        leaves_source = low < 0 || high + WIDTH > source.span;
        if (leaves_source) break;
        const int shift = (src_lane - lane) & (WIDTH - 1);
        const DstVector fresh = as_dst(ARGS, source, shifted(load(source, low), load(source, high), shift));
        UNROLLED(i, DST_WORDS) {
            const uint mask = mask_from(lane, i);
            vector.words[i] = (fresh.words[i] & mask) | (vector.words[i] & ~mask);
        }
        position = end;
    }
    // Only the first and the last vector of a source can reach outside it.
    if (leaves_source) {
#pragma unroll 1
        for (offset_t position = from; position < to; position++) {
            const Source source = source_at(ARGS, position);
            target[position - lane0] =
                position >= END ? 0 : converted(source, source_get(source, src_at(position)));
        }
        return;
    }
#endif

    if (PADDED_END > END && to > END) {
        const int lanes = max(END - lane0, (offset_t)0);
        UNROLLED(i, DST_WORDS) vector.words[i] &= ~mask_from(lanes, i);
    }
    if (WHOLE_VECTORS || to - from == WIDTH)
        *(global dst_access*)target = vector.whole;
    else
        UNROLLED(i, WIDTH) if (lane0 + i >= from && lane0 + i < to) target[i] = vector.lanes[i];
}
