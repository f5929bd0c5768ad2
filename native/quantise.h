// A matrix's input as integers. A row is a run of groups, as the matrix's are:
//
//   group = its blocks, then the float sum of its values, which takes the weights' zero point and offset out
//   block = `block_size` integers, then their float scale
//
// Where the matrix has one zero point and no offsets, the sum is stored times minus that zero point.
#pragma once

#include "pass.h"

// `scratch` has room for one group with its padding.
void quantise_row(uint8_t *to, const float *from, const LinearOp *op, float *scratch);
