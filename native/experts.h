// The two ends of a mixture of experts. Between them, ordinary ops run on the pairs.
#pragma once

#include "pass.h"

// Sets the batch's counts of pairs and groups.
void route(const Pass *pass, const RouteOp *op, Batch *batch);

// The task of a `MixOp` for one row.
void mix_row(const void *context, int64_t row, int thread);
