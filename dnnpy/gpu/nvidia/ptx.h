// Named wrappers round the PTX instructions of sm_75 and later.
//
// A "pair" is two values of the operands' 16-bit type, HALF ("f16" or "bf16"), in one register.
// Addresses in shared memory are 32-bit numbers.

#define shared_address(pointer) ((uint)(size_t)(pointer))
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define STRING(x) #x
#define EXPANDED_STRING(x) STRING(x)

// Past the limit on static arrays, the CUDA runtime swaps this stand-in for dynamic shared memory.
#if DYNAMIC_SHARED
#define SHARED_ARRAY(type, name, count, alignment)                                             \
    uint name##_address;                                                                       \
    __asm__("{ .shared .align 16 .b8 dynamic_shared[16]; /* %1 bytes */ mov.u32 %0, dynamic_shared; }" \
            : "=r"(name##_address) : "n"((int)sizeof(type) * (count)));                        \
    local type* const name = (local type*)(size_t)name##_address
#else
#define SHARED_ARRAY(type, name, count, alignment) local type name[count] __attribute__((aligned(alignment)))
#endif

INLINE void sync_warp(void) { __asm__ volatile("bar.warp.sync 0xffffffff;" ::: "memory"); }

// For a value that is the same in every lane: it lets the compiler keep it in a uniform register.
INLINE uint uniform(uint x) {
    __asm__ volatile("shfl.sync.idx.b32 %0, %0, 0, 31, 0xffffffff;" : "+r"(x));
    return x;
}
#define warp_index() uniform(get_local_id(0) / 32)

INLINE int from_lane(int x, int lane) {
    __asm__ volatile("shfl.sync.idx.b32 %0, %0, %1, 31, 0xffffffff;" : "+r"(x) : "r"(lane));
    return x;
}

INLINE uint from_lane_of_four(uint x, int lane) {
    __asm__ volatile("shfl.sync.idx.b32 %0, %0, %1, 0x1c1f, 0xffffffff;" : "+r"(x) : "r"(lane));
    return x;
}

INLINE uint opaque(uint x) {
    __asm__("" : "+r"(x));
    return x;
}

// What is computed from it stays inside its loop, and takes no register outside.
INLINE int fresh_lane(void) {
    uint id = get_local_id(0);
    __asm__ volatile("" : "+r"(id));
    return id % 32;
}

// (bits & mask) ^ flip, in one instruction.
INLINE uint mask_and_flip(uint bits, uint mask, uint flip) {
    uint out;
    __asm__("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(out) : "r"(bits), "r"(mask), "r"(flip));
    return out;
}

// Those of `set` where the mask is set, and of `clear` elsewhere.
INLINE uint select_bits(uint clear, uint set, uint mask) {
    uint out;
    __asm__("lop3.b32 %0, %1, %2, %3, 0xd8;" : "=r"(out) : "r"(clear), "r"(set), "r"(mask));
    return out;
}

// The bytes that the four low nibbles of `selectors` choose from eight.
INLINE uint permute(uint low, uint high, uint selectors) {
    uint out;
    __asm__("prmt.b32 %0, %1, %2, %3;" : "=r"(out) : "r"(low), "r"(high), "r"(selectors));
    return out;
}

// For data that is read once: it does not displace the activations from L1.
INLINE uint4 load_streaming(global const void* from) {
    uint x, y, z, w;
    __asm__ volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "l"(from));
    return (uint4)(x, y, z, w);
}

// For data that another work-group of this launch wrote; zeros if it does not exist.
INLINE uint4 load_coherent(global const void* from, bool exists) {
    uint x = 0, y = 0, z = 0, w = 0;
    __asm__ volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4]; }"
                     : "+r"(x), "+r"(y), "+r"(z), "+r"(w) : "l"(from), "r"((uint)exists) : "memory");
    return (uint4)(x, y, z, w);
}

// From sm_80. Copies `size` bytes to shared memory, and fills up to 16 with zeros. Past L1, a copy is faster
// unless it takes only a part of a sector.
#if COPIES_THROUGH_L1
#define CP_ASYNC "cp.async.ca.shared.global.L2::128B [%0], [%1], 16, %2;"
#else
#define CP_ASYNC "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
#endif
INLINE void copy_async(uint to, global const void* from, int size) {
    __asm__ volatile(CP_ASYNC :: "r"(to), "l"(from), "r"(size) : "memory");
}
INLINE void copy_async_if(bool is_needed, uint to, global const void* from, int size) {
    __asm__ volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p " CP_ASYNC " }"
                     :: "r"(to), "l"(from), "r"(size), "r"((uint)is_needed) : "memory");
}
#define commit_copies() __asm__ volatile("cp.async.commit_group;" ::: "memory")
#define wait_copies(pending) __asm__ volatile("cp.async.wait_group %0;" :: "n"(pending) : "memory")

// The tensor cores would truncate.
INLINE uint round_tf32(uint bits) {
    uint out;
    __asm__("cvt.rna.tf32.f32 %0, %1;" : "=r"(out) : "f"(as_float(bits)));
    return out;
}

// Four 8x8 matrices of 16-bit elements. Lane l names row l % 8 of matrix l / 8, and receives
// from each matrix the pair l % 4 of row l / 4.
#define MATRIX_LOADER(name, modifier)                                                           \
    INLINE uint4 name(uint address) {                                                           \
        uint x, y, z, w;                                                                        \
        __asm__ volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 "                \
                         "{%0, %1, %2, %3}, [%4];"                                              \
                         : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "r"(address) : "memory");       \
        return (uint4)(x, y, z, w);                                                             \
    }
MATRIX_LOADER(load_matrices, "")
MATRIX_LOADER(load_matrices_transposed, ".trans")

// The 128-byte swizzle: where the byte at `offset` of a 1024-aligned tile lies. It spreads the
// 16-byte cells of a column over all banks.
#define swizzled(offset) ((offset) ^ ((offset) >> 3 & 0x70))
// A swizzled offset, moved by a constant one that shares only swizzled bits with it. The sum costs no instruction.
#define moved(offset, step) (((offset) ^ (step) & 0x70) + ((step) & ~0x70))

#ifdef HALF
INLINE uint pair_fma(uint a, uint b, uint c) {
    uint out;
    __asm__("fma.rn." HALF "x2 %0, %1, %2, %3;" : "=r"(out) : "r"(a), "r"(b), "r"(c));
    return out;
}
#define PAIR_ONE (IS_BF16 ? 0x3f803f80u : 0x3c003c00u)
#define pair_add(a, b) pair_fma(a, PAIR_ONE, b)
#define pair_mul(a, b) pair_fma(a, b, 0x80008000u)

INLINE uint make_pair(float low, float high) {
    uint out;
#if NVIDIA_SM >= 80
    __asm__("cvt.rn." HALF "x2.f32 %0, %1, %2;" : "=r"(out) : "f"(high), "f"(low));
#else
    __asm__("{ .reg .b16 l, h; cvt.rn.f16.f32 l, %2; cvt.rn.f16.f32 h, %1; mov.b32 %0, {l, h}; }"
            : "=r"(out) : "f"(high), "f"(low));
#endif
    return out;
}

INLINE float2 split_pair(uint pair) {
#if IS_BF16
    return (float2)(as_float(pair << 16), as_float(pair & 0xffff0000u));
#else
    float low, high;
    __asm__("{ .reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }"
            : "=f"(low), "=f"(high) : "r"(pair));
    return (float2)(low, high);
#endif
}
#endif

// The tensor cores add up `product_t`s. With BYTE_TOKENS those are scaled, and join the sums, after
// each group along K. Otherwise they are the sums.
#if SUMS_INTEGERS
typedef int product_t;
#define PRODUCT_REGISTER "+r"
#else
typedef float product_t;
#define PRODUCT_REGISTER "+f"
#endif
#if SUMS_INTEGERS && !BYTE_TOKENS
typedef int sum_t;
typedef int4 sum_t4;
typedef int8 sum_t8;
#define as_sum_t8 as_int8
#define SUM_REGISTER "+r"
#else
typedef float sum_t;
typedef float4 sum_t4;
typedef float8 sum_t8;
#define as_sum_t8 as_float8
#define SUM_REGISTER "+f"
#endif

#ifdef MMA
// c (16x8) += a (16 x 32 bytes) * b (32 bytes x 8). With g = lane / 4 and t = lane % 4, a lane holds
// word t of a's rows g and g + 8, then word t + 4 of both; words t and t + 4 of b's column g; and
// columns 2t and 2t + 1 of c's rows g and g + 8.
#define FOUR_PRODUCTS(c) PRODUCT_REGISTER(c[0]), PRODUCT_REGISTER(c[1]), PRODUCT_REGISTER(c[2]), PRODUCT_REGISTER(c[3])
#if NVIDIA_SM >= 80
INLINE void mma(product_t c[4], uint4 a, uint b0, uint b1) {
    __asm__("mma.sync.aligned." MMA " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : FOUR_PRODUCTS(c) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}
#else
// Turing takes 16 bytes of K at a time, and of integers only 8 rows.
INLINE void mma_half(product_t c[4], uint2 a, uint b) {
#if SUMS_INTEGERS
    UNROLL for (int i = 0; i < 4; i += 2)
        __asm__("mma.sync.aligned." MMA " {%0, %1}, {%2}, {%3}, {%0, %1};"
                : "+r"(c[i]), "+r"(c[i + 1]) : "r"(i ? a.y : a.x), "r"(b));
#else
    __asm__("mma.sync.aligned." MMA " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : FOUR_PRODUCTS(c) : "r"(a.x), "r"(a.y), "r"(b));
#endif
}

INLINE void mma(product_t c[4], uint4 a, uint b0, uint b1) {
    mma_half(c, a.lo, b0);
    mma_half(c, a.hi, b1);
}
#endif
#endif
