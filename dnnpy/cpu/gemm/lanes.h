// Vectors as wide as the CPU's registers, and loads that fill them.
//
//   LANES             8, or 16 with AVX-512
//   NATIVE_CODE       the kernel becomes machine code by way of LLVM, whose intrinsics work
//   INTEGER_OPERANDS  an `operand` is an s32 that is scaled last; else a dequantized f32
//   X_has_runs        LANES neighbours along tensor X's last axis can be loaded at once
//
// Clang's builtins stand for OpenCL's conversions, loads and prefetch, which PoCL turns into
// function calls that spill every vector register.

#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define CACHE_ALIGNED __attribute__((aligned(64)))
#define SMALLER(a, b) ((a) < (b) ? (a) : (b))
#define LARGER(a, b) ((a) > (b) ? (a) : (b))

// PoCL may compile for an older CPU than it reports. Intel's runtime does not name its target.
#if LANES == 16 && NATIVE_CODE && (defined(__AVX512F__) || defined(__SPIR__))
#define HAS_AVX512 1
#else
#define HAS_AVX512 0
#endif

#if LANES == 16
#define WIDE(type) type##16
#define BY_EIGHTS(type, low, high) ((type##16)(low, high))
#else
#define WIDE(type) type##8
#define BY_EIGHTS(type, low, high) (low)
#endif
typedef WIDE(float) floats;
typedef WIDE(int) ints;
typedef WIDE(uint) uints;
typedef short shorts __attribute__((ext_vector_type(2 * LANES)));
#define LANE_NUMBERS BY_EIGHTS(int, (int8)(0, 1, 2, 3, 4, 5, 6, 7), (int8)(8, 9, 10, 11, 12, 13, 14, 15))
#define convert_to(type, v) __builtin_convertvector(v, type)
#define bits_as(type, v) __builtin_astype(v, type)

#if INTEGER_OPERANDS
typedef int operand;
typedef int8 term8;
typedef ints operands;
#else
typedef float operand;
typedef float8 term8;
typedef floats operands;
#endif

// The type hint keeps Intel's runtime from vectorizing across work-items, and the least width
// keeps PoCL from splitting vectors in two.
#define CPU_KERNEL                                                             \
    kernel __attribute__((reqd_work_group_size(1, 1, 1), vec_type_hint(floats), \
                          min_vector_width(32 * LANES)))

typedef global const uchar* Bytes;
#define address_of(t, offset) \
    ((Bytes)t##_ptr + (t##_bits == 4 ? (offset) >> 1 : (offset) * (t##_bits / 8)))

// A hint only: it reads nothing, so the address may lie outside the tensor.
#if NATIVE_CODE
#define prefetch_to_level(address, level) \
    __builtin_prefetch((const void*)(size_t)(address), 0, 4 - (level))
#else
#define prefetch_to_level(address, level) ((void)0)
#endif

#define UNALIGNED_READER(name, type)                                   \
    INLINE type name(Bytes bytes) {                                    \
        typedef type unaligned __attribute__((aligned(1)));            \
        return *(global const unaligned*)bytes;                        \
    }
UNALIGNED_READER(read_word, uint)
UNALIGNED_READER(read_words, uints)
UNALIGNED_READER(read_chars, WIDE(char))
UNALIGNED_READER(read_uchars, WIDE(uchar))
UNALIGNED_READER(read_ushorts, WIDE(ushort))
UNALIGNED_READER(read_uchar8, uchar8)

INLINE ints read_nibbles(Bytes bytes) {
    const uint8 shifts = (uint8)(0, 4, 8, 12, 16, 20, 24, 28);
    const uints words = BY_EIGHTS(uint, (uint8)read_word(bytes), (uint8)read_word(bytes + 4));
    return bits_as(ints, words >> BY_EIGHTS(uint, shifts, shifts) & 15);
}

INLINE floats read_halves(Bytes bytes) {
#if LANES == 16 && defined(__AVX512F__)
    return __builtin_ia32_vcvtph2ps512_mask(as_short16(read_ushorts(bytes)), (floats)0, -1, 4);
#elif LANES == 16
    const ushort16 bits = read_ushorts(bytes);
    return vload_half16(0, (const half*)&bits);
#else
    return decode8_f16(read_ushorts(bytes));
#endif
}

// LANES elements that lie side by side. `type` is a constant, so one case remains.
INLINE ints adjacent_ints(const int type, Bytes bytes) {
    switch (type) {
    case TYPE_u4: return read_nibbles(bytes);
    case TYPE_s4: return (read_nibbles(bytes) ^ 8) - 8;
    case TYPE_u8: return convert_to(ints, read_uchars(bytes));
    case TYPE_s8: return convert_to(ints, read_chars(bytes));
    default: return bits_as(ints, read_words(bytes));
    }
}

INLINE floats adjacent_floats(const int type, Bytes bytes) {
#define DECODED(name, read, step) \
    BY_EIGHTS(float, decode8_##name(read(bytes)), decode8_##name(read(bytes + step)))
    switch (type) {
    case TYPE_f32: return bits_as(floats, read_words(bytes));
    case TYPE_f16: return read_halves(bytes);
    case TYPE_bf16: return bits_as(floats, convert_to(uints, read_ushorts(bytes)) << 16);
    case TYPE_f8_e5m2: return DECODED(f8_e5m2, read_uchar8, 8);
    case TYPE_f8_e4m3: return DECODED(f8_e4m3, read_uchar8, 8);
    case TYPE_e8m0: return DECODED(e8m0, read_uchar8, 8);
    case TYPE_f4_e2m1: return DECODED(f4_e2m1, get_nibbles8, 4);
    default: return convert_to(floats, adjacent_ints(type, bytes));
    }
}

// It heeds the low four bits of each index.
typedef float16 Table __attribute__((aligned(4)));
#if HAS_AVX512
float16 look_up(float16 table, int16 indices) __asm__("llvm.x86.avx512.permvar.sf.512");
#elif LANES == 16
#define look_up(table, indices) __builtin_shufflevector(table, (indices) & 15)
#else
#if NATIVE_CODE && (defined(__AVX2__) || (defined(__SPIR__) && CPU_HAS_AVX2))
float8 look_up_eight(float8 table, int8 indices) __asm__("llvm.x86.avx2.permps");
#else
#define look_up_eight(table, indices) __builtin_shufflevector(table, (indices) & 7)
#endif
#define look_up(table, indices) ((indices) << 28 < 0 ? look_up_eight((table).hi, indices) : look_up_eight((table).lo, indices))
#endif

#define load_float(t, b, i, j) t##_load(b, i, j)
#define load_float8(t, b, i, j) t##_load8(b, i, j)
#define load_int(t, b, i, j) t##_load_int(b, i, j)
#define load_int8(t, b, i, j) \
    (t##_type == TYPE_s4 ? decode8_s4(t##_get8(b, i, j)) : convert_to(int8, t##_get8(b, i, j)))

// Defines a function that loads LANES columns of tensor t, from a multiple j of LANES, with 0 for
// those from `width` on. Callers stay below `width` rounded up to `step`.
#define LOADER(name, type, t, width, step)                                                         \
    INLINE type##s name(PARAMS, idx b, idx i, idx j) {                                             \
        if (width % step == 0 || j + LANES <= width)                                               \
            return t##_has_runs && t##_has_gaps && t##_offset(b, i, j) < 0 ? (type##s)0            \
                : t##_has_runs                                                                     \
                ? adjacent_##type##s(t##_type, address_of(t, t##_offset(b, i, j)))                 \
                : BY_EIGHTS(type, load_##type##8(t, b, i, j), load_##type##8(t, b, i, j + 8));     \
        union { type##s all; type##8 low; type lanes[LANES]; } v = {0};                            \
        idx c = j;                                                                                 \
        if (LANES > 8 && width % LANES >= 8 && j < width) v.low = load_##type##8(t, b, i, j), c += 8; \
        if (width % 8) ROLLED for (; c < width; c++) v.lanes[c - j] = load_##type(t, b, i, c);     \
        return v.all;                                                                              \
    }

#if INTEGER_OPERANDS
#define OPERAND_LOADER(name, t, width, step) LOADER(name, int, t, width, step)
#define adjacent_operands(t, offset) adjacent_ints(t##_type, address_of(t, offset))
#define load_operand load_int
#else
#define OPERAND_LOADER(name, t, width, step) LOADER(name, float, t, width, step)
#define adjacent_operands(t, offset) adjacent_floats(t##_type, address_of(t, offset))
#define load_operand load_float
#endif

// One round of a transposition takes the even, or the odd, parts of two vectors: single lanes
// within each quad in the first two rounds, and then whole quads.
#if LANES == 16
#define ROUNDS 4
#define LANES_OF_QUADS(p) QUAD_LANES(p), QUAD_LANES(p + 4), QUAD_LANES(p + 8), QUAD_LANES(p + 12)
#define QUADS(p) QUAD(p), QUAD(p + 8), QUAD(p + 16), QUAD(p + 24)
#else
#define ROUNDS 3
#define LANES_OF_QUADS(p) QUAD_LANES(p), QUAD_LANES(p + 4)
#define QUADS(p) QUAD(p), QUAD(p + 8)
#endif
#define QUAD_LANES(p) p, p + 2, p + LANES, p + LANES + 2
#define QUAD(p) p, p + 1, p + 2, p + 3
#define parts_of(a, b, round, parity)                                    \
    (round < 2 ? __builtin_shufflevector(a, b, LANES_OF_QUADS(parity)) \
               : __builtin_shufflevector(a, b, QUADS(4 * parity)))

INLINE void transpose(operands v[LANES]) {
    UNROLLED for (int round = 0; round < ROUNDS; round++) {
        operands next[LANES];
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            next[i] = parts_of(v[2 * i], v[2 * i + 1], round, 0);
            next[i + LANES / 2] = parts_of(v[2 * i], v[2 * i + 1], round, 1);
        }
        UNROLLED for (int i = 0; i < LANES; i++) v[i] = next[i];
    }
}

// Lane i of the result is the sum over the lanes of v[i].
INLINE operands sums_of_lanes(operands v[LANES]) {
    UNROLLED for (int round = 0; round < ROUNDS; round++)
        UNROLLED for (int i = 0; i < LANES / 2; i++)
            if (i < LANES / 2 >> round)
                v[i] = parts_of(v[2 * i], v[2 * i + 1], round, 0) +
                       parts_of(v[2 * i], v[2 * i + 1], round, 1);
    return v[0];
}
