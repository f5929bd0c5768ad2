// A matrix's input as integers. A row is a run of groups, as the matrix's are:
//
//   group = its blocks, then the float sum of its values, which takes the weights' zero point out
//   block = `block_size` integers, then their float scale
#pragma once

#include <stdbool.h>

#include "kernels.h"

// Whether its inputs have 16 bits, and not 8.
INLINE bool has_wide_inputs(const Matrix *matrix) { return HAS_WIDE_INPUTS && matrix->bits == __CHAR_BIT__; }

// `scratch` has room for the inputs and one more block.
void quantise_row(uint8_t *to, const float *from, const Matrix *matrix, float *scratch);
