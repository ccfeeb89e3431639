// The packed operands, in which a fragment is one block read. K has zeros up to PADDED_K.
//
//   src:      [batch][M / FRAGMENT_ROWS][PADDED_K / FRAGMENT_K][FRAGMENT_ROWS][32 bytes]
//   weights:  [batch][N / LANES][PADDED_K / PER_WORD][LANES] words
//
// A word of weights decodes to REGISTERS words of B, each of FIELDS operands. Field j of register r
// comes from code j * REGISTERS + r, so that a shift and a mask put a register's codes in place.

#include "gpu/intel/xmx.h"

#define PER_WORD (32 / weights_bits)
#define FIELDS (32 / OPERAND_BITS)
#define REGISTERS (OPERAND_BITS / weights_bits)
#define CODE_MASK ((1u << weights_bits) - 1)
