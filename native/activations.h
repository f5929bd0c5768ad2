// Work on one row of activations. No row's result depends on another row.
#pragma once

#include <stdbool.h>

#include "kernels.h"

INLINE float *row_of(Buffer buffer, int64_t row) { return buffer.data + (row * buffer.stride); }

INLINE Buffer from_row(Buffer buffer, int64_t row) { return (Buffer){row_of(buffer, row), buffer.stride}; }

// `to` may be `from`.
void rms_norm(float *to, const float *from, const Norm *norm);

// SiLU or GELU of the first `width` values, times the next `width`, in place of the first.
void apply_gate(float *gate_up, int64_t width, bool uses_gelu);

// Turns pairs that lie half of `size` apart. `angles` holds their cosines, then their sines.
void rotate(float *head, const float *angles, int64_t size);

// The `k` largest values' indices and scores, best first, and the lowest index on a tie. NaN anywhere is NaN first.
void find_top(const float *logits, int64_t count, int64_t k, int32_t *ids, float *scores);

// Turns `k` top logits into their probabilities.
void to_probabilities(const float *logits, int64_t count, int64_t k, float *scores);
