// Reads the sources of a concat; see concat_sources.py. All slots have the type of the first.

#define source_bits slot_0_bits
typedef slot_0_t source_t;
#define source_ptr(source) ((global const source_t*)(source).buffer + (source).first)

#if source_bits == 4
#define source_get(source, offset) get_nibble((source).buffer, (source).first + (offset))
#else
#define source_get(source, offset) source_ptr(source)[offset]
#endif

// From a source's bits to dst's. Eltwise post-ops need no indices.
#if COPIES_BITS
#define converted(source, raw) (raw)
#define converted8(source, raw) (raw)
#else
#define converted(source, raw) result((source).scale * slot_0_decode(raw), 0, 0, 0)
#define converted8(source, raw) result8((source).scale * slot_0_decode8(raw), 0, 0, 0)
#endif
