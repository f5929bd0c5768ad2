// The ops that carry a state from row to row. abi.h says how a `Recurrence` lets rows be dropped again.
//
// One recurrence serves prefill, decoding and trees, and reading a row from the log repeats the very same operations.
// So a row's bits do not depend on when the state read its ancestors.
#pragma once

#include "pass.h"

// Its state is the last `taps` - 1 inputs, and a row of its log is one input. Each is padded to whole tiles.
void convolve(const Pass *pass, const ConvolveOp *op);

// Each head's state is [padded value size / TILE][key size][TILE]. Its part of a row of the log is what changes the
// state: the correction (padded to whole tiles), the key and the decay, padded to whole tiles again.
void apply_delta_rule(const Pass *pass, const DeltaOp *op);

// The log's row for a slot, given the first slot that it holds.
INLINE float *log_row(const Recurrence *sequence, StateLayer layer, int64_t first_slot, int64_t slot) {
    return sequence->log + ((slot - first_slot) * sequence->log_stride) + layer.log;
}
