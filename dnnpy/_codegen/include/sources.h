// Reads the sources of a concat; see concat_sources.py. All slots have the type of the first.

#define piece_bits slot_0_bits
typedef slot_0_t piece_t;
#define piece_ptr(piece) ((global const piece_t*)(piece).buffer + (piece).first)

#if piece_bits == 4
#define piece_get(piece, offset) get_nibble((piece).buffer, (piece).first + (offset))
#else
#define piece_get(piece, offset) piece_ptr(piece)[offset]
#endif

// From a source's bits to dst's. Eltwise post-ops need no indices.
#if COPIES_BITS
#define converted(piece, raw) (raw)
#define converted8(piece, raw) (raw)
#else
#define converted(piece, raw) result((piece).scale * slot_0_decode(raw), 0, 0, 0)
#define converted8(piece, raw) result8((piece).scale * slot_0_decode8(raw), 0, 0, 0)
#endif
