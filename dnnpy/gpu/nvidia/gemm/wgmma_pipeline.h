// The ring of stages between the loader and the main loop of wgmma.cl, and its barriers.

// Barriers follow the stages and the staging area.
#define stage_address(ring) ((ring).start + (ring).stage * STAGE_BYTES)
#define stage_scales(ring) ((local uchar*)(size_t)(stage_address(ring) + A_BYTES + B_BYTES))
#define full_barrier(ring) ((ring).start + STAGES * STAGE_BYTES + WARPS * 4096 + (ring).stage * 16)
#define empty_barrier(ring) (full_barrier(ring) + 8)

// The warps that fill the ring find their first work before they wait for the maps and barriers.
INLINE void await_setup(void) {
    await_last_kernel();
    sync_warp();
    __asm__ volatile("bar.sync 1, %0;" :: "n"(32 * (WARPS + (SCALE_BYTES || src_has_gaps ? 4 : 1))) : "memory");
}
