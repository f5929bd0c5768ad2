#pragma once

#include "pass.h"

// Each output is summed by one thread.
void linear(const Pass *pass, const LinearOp *op);

// One output's weights as floats: an embedding is stored as a matrix is, and may be the LM head's.
void read_weights(float *to, const Matrix *matrix, int64_t output);
