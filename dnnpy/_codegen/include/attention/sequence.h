// Where a sequence's queries lie, and how many keys it has. Both may come from device memory, so
// both are clamped to the tensors.

typedef struct {
    idx index;
    idx first_token, queries;  // along axis 2 of query and dst
    idx keys;
} Sequence;

#define SMALLER_INDEX(a, b) min((idx)(a), (idx)(b))
#define CLAMPED_INDEX(x, low, high) max((idx)(low), SMALLER_INDEX(x, high))

#if HAS_query_offsets
#define first_token_of(index) CLAMPED_INDEX(query_offsets_load_int(0, 0, index), 0, M)
#define query_batch_of(sequence) 0
#else
#define query_batch_of(sequence) (sequence).index
#endif

INLINE Sequence sequence_at(PARAMS, idx index) {
    Sequence sequence = {index, 0, M, CAPACITY};
#if HAS_query_offsets
    sequence.first_token = first_token_of(index);
    sequence.queries = max(first_token_of(index + 1) - sequence.first_token, (idx)0);
#endif
#if HAS_kv_lengths
    sequence.keys = CLAMPED_INDEX(kv_lengths_load_int(0, 0, index), 0, CAPACITY);
#endif
    return sequence;
}
