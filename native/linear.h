#pragma once

#include "pass.h"
#include "pool.h"

// An op that treats each row alone.
typedef struct {
    Task *task;  // or null
    Job job;
} RowWork;

// Each output is summed by one thread.
// `before` runs on each row just ahead of its rounding, which spares the threads a wait and the row a trip to memory.
void linear(const Pass *pass, const LinearOp *op, RowWork before);

// One output's weights as floats: an embedding is stored as a matrix is, and may be the LM head's.
void read_weights(float *to, const Matrix *matrix, int64_t output);
