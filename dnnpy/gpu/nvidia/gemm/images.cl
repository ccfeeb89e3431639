// The copy of images.py. A work-item makes one of a pixel's CELLS cells of 16 bytes. Neighbours take CELLS_BESIDE
// cells of each of 32 pixels, and then their next cells.

#define WIDTH (128 / src_bits)
#define GROUP_CELLS CEIL_DIV(CHANNELS, WIDTH)

kernel void copy_images(PARAMS) {
    const ulong block = get_global_id(0) / (32 * CELLS);
    const uint own = get_global_id(0) % (32 * CELLS);
    const uint cell = own / (32 * CELLS_BESIDE) * CELLS_BESIDE + own % CELLS_BESIDE;
    const ulong pixel = block * 32 + own / CELLS_BESIDE % 32;
    if (pixel >= PIXELS) return;
    union {
        src_t elements[WIDTH];
        uint4 words;
    } run;
#pragma unroll
    for (int i = 0; i < WIDTH; i++) {
        const uint channel = cell % GROUP_CELLS * WIDTH + i;
        run.elements[i] = channel < CHANNELS ? src_ptr[OFFSET(pixel, cell / GROUP_CELLS * CHANNELS + channel)] : 0;
    }
    ((global uint4*)temp_images_ptr)[pixel * CELLS + cell] = run.words;
}
