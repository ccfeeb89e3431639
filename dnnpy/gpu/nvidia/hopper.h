// Named wrappers round Hopper's instructions: barriers in shared memory, the tensor copy engine
// (TMA) and wgmma.
//
// The OpenCL compiler targets sm_90, which lacks some of them. SM90A turns those into PTX comments;
// the compiled PTX is then retargeted to sm_90a and the marker removed (ptx_edits.py).

#include "gpu/nvidia/ptx.h"

#define SM90A "//sm90a "

#define release_registers(count) __asm__ volatile(SM90A "setmaxnreg.dec.sync.aligned.u32 %0;\n" :: "n"(count))
#define claim_registers(count) __asm__ volatile(SM90A "setmaxnreg.inc.sync.aligned.u32 %0;\n" :: "n"(count))

// Under CUDA a kernel starts before the last has ended, and waits for it at once. One with these marks waits at
// them instead (_runtime/cuda/ptx.py). Each thread must pass one before it touches global memory.
#define await_last_kernel() __asm__ volatile("//await the last kernel\n" ::: "memory")

INLINE void barrier_init(uint address, uint arrivals) {
    __asm__ volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(address), "r"(arrivals) : "memory");
}
INLINE void barrier_arrive(uint address) {
    __asm__ volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(address) : "memory");
}
INLINE void barrier_arrive_expecting(uint address, uint bytes) {
    __asm__ volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                     :: "r"(address), "r"(bytes) : "memory");
}
INLINE void barrier_wait(uint address, uint parity) {
    __asm__ volatile("{\n.reg .pred done;\nWAIT:\n"
                     "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n@!done bra WAIT;\n}"
                     :: "r"(address), "r"(parity) : "memory");
}
// One arrival for the thread, once its cp.async copies so far have landed.
INLINE void arrive_after_copies(uint address) {
    __asm__ volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" :: "r"(address) : "memory");
}
#define wait_all_copies() __asm__ volatile("cp.async.wait_all;" ::: "memory")
// The tensor cores read shared memory through another proxy than stores and cp.async write it.
INLINE void fence_for_wgmma(void) { __asm__ volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
// Lets the copy engine see barriers that were just initialised.
INLINE void publish_barriers(void) {
    __asm__ volatile("fence.mbarrier_init.release.cluster;\nfence.proxy.async;" ::: "memory");
}

// A place in a ring of STAGES stages.
typedef struct {
    uint start, stage, phase;
} Ring;

INLINE void advance(Ring* ring) {
    if (++ring->stage == STAGES) {
        ring->stage = 0;
        ring->phase ^= 1;
    }
}

// One arrival for the warp.
INLINE void signal(uint address) {
    if (get_local_id(0) % 32 == 0) barrier_arrive(address);
}

// Told that it moves tf32, the copy engine rounds to nearest; wgmma alone would truncate.
#if ELEMENT_BYTES == 4
#define MAP_TYPE "11"
#define MAP_UNIT 4
#else
#define MAP_TYPE "0"
#define MAP_UNIT 1
#endif

#define MAP_FIELD(field, bits) SM90A "tensormap.replace.tile." field ".shared::cta.b1024.b" #bits " [%0], "
#define SET_MAP_CONSTANT(field, value) \
    __asm__ volatile(MAP_FIELD(field, 32) value ";\n" :: "r"(draft) : "memory")
#define SET_MAP_LONG(field, axis, value) \
    __asm__ volatile(MAP_FIELD(field, 64) axis "%1;\n" :: "r"(draft), "l"(value) : "memory")
#define SET_MAP_AXIS(axis, extent, box)                                   \
    __asm__ volatile(MAP_FIELD("global_dim", 32) #axis ", %1;\n"          \
                     MAP_FIELD("box_dim", 32) #axis ", %2;\n"             \
                     MAP_FIELD("element_stride", 32) #axis ", 1;\n"       \
                     :: "r"(draft), "r"((uint)(extent)), "r"((uint)(box)) : "memory")

#ifdef MAP_STRIDE_UNIT
// OpenCL's host API cannot make a tensor map, so a whole warp drafts one in 128 bytes of shared
// memory and publishes it at `map`. It describes a tensor of bytes with `extents`, of which `box`
// is copied at a time, swizzled, with zeros for what lies outside. A fourth coordinate counts
// 16-byte steps, and so reaches any matrix of a batch.
INLINE void make_tensor_map(global void* map, local uint* draft_words, global const void* tensor,
                            uint3 extents, ulong2 strides, uint3 box) {
    const uint draft = shared_address(draft_words);
    draft_words[get_local_id(0) % 32] = 0;
    sync_warp();
    if (get_local_id(0) % 32 == 0) {
        SET_MAP_LONG("global_address", "", tensor);
        SET_MAP_CONSTANT("rank", "3");
        SET_MAP_AXIS(0, extents.x / MAP_UNIT, box.x / MAP_UNIT);
        SET_MAP_AXIS(1, extents.y, box.y);
        SET_MAP_AXIS(2, extents.z, box.z);
        SET_MAP_AXIS(3, INT_MAX, 1);
        SET_MAP_LONG("global_stride", "0, ", strides.x / MAP_STRIDE_UNIT);
        SET_MAP_LONG("global_stride", "1, ", strides.y / MAP_STRIDE_UNIT);
        SET_MAP_LONG("global_stride", "2, ", 16UL / MAP_STRIDE_UNIT);
        SET_MAP_CONSTANT("elemtype", MAP_TYPE);
        SET_MAP_CONSTANT("interleave_layout", "0");
        SET_MAP_CONSTANT("swizzle_mode", "3");
        SET_MAP_CONSTANT("fill_mode", "0");
    }
    sync_warp();
    await_last_kernel();
    __asm__ volatile(SM90A "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic"
                           ".release.gpu.sync.aligned [%0], [%1], 128;\n"
                     "cp.async.bulk.commit_group;\ncp.async.bulk.wait_group.read 0;"
                     :: "l"(map), "r"(draft) : "memory");
    sync_warp();
}
#endif

// For the thread that copies, before it first uses a map.
INLINE void acquire_map(global const void* map) {
    __asm__ volatile(SM90A "fence.proxy.tensormap::generic.acquire.gpu [%0], 128;\n" :: "l"(map) : "memory");
}

INLINE void copy_box(uint to, global const void* map, int4 at, uint arrival) {
    __asm__ volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%0], [%1, {%2, %3, %4, %5}], [%6];"
                     :: "r"(to), "l"(map), "r"(at.x / MAP_UNIT), "r"(at.y), "r"(at.z), "r"(at.w), "r"(arrival)
                     : "memory");
}

// Describes a swizzled operand to wgmma: groups of 8 lines of 128 bytes are 1024 bytes apart. Where
// K is not innermost, each further 128 bytes of M or N lie 64 lines on.
// Only the low word varies, and adding 1 to it moves 16 bytes on.
INLINE uint matrix_descriptor(uint address) {
    return uniform((address & 0x3ffff) >> 4 | (8192 >> 4) << 16);
}
#define whole_descriptor(low) as_ulong((uint2)(low, 1024 >> 4 | 1 << 30))

#define wgmma_fence() __asm__ volatile(SM90A "wgmma.fence.sync.aligned;\n" ::: "memory")
#define wgmma_commit() __asm__ volatile(SM90A "wgmma.commit_group.sync.aligned;\n" ::: "memory")
#define wgmma_wait(pending) \
    __asm__ volatile(SM90A "wgmma.wait_group.sync.aligned " EXPANDED_STRING(pending) ";\n" ::: "memory")

// Keeps the compiler from moving a use of the sums across the instructions above.
INLINE void pin(sum_t* sums, int count) {
    UNROLL for (int i = 0; i < count; i++) __asm__ volatile("" : SUM_REGISTER(sums[i]) :: "memory");
}
INLINE void pin_products(product_t* products, int count) {
    UNROLL for (int i = 0; i < count; i++) __asm__ volatile("" : PRODUCT_REGISTER(products[i]) :: "memory");
}
