// Work on one row of activations. No row's result depends on another row.
#pragma once

#include "pass.h"

INLINE Floats times_sigmoid(Floats x, Floats argument) { return x / (1.0F + exponential(-argument)); }

// Any but the clamped one, which needs both inputs of a gate.
INLINE Floats activate(Floats x, int64_t activation) {
    const float gelu_linear = 1.5957691216F;  // 2 * sqrt(2 / pi)
    const float gelu_cubic = 0.044715F;
    switch (activation) {
        case ACTIVATION_SILU:
            return times_sigmoid(x, x);
        case ACTIVATION_GELU_TANH:
            return times_sigmoid(x, gelu_linear * x * (1.0F + (gelu_cubic * x * x)));
        case ACTIVATION_SIGMOID:
            return times_sigmoid(splat(1.0F), x);
        default:
            return x;
    }
}

// In these three, `to` may be the input. With `adds`, the result is added to what is there.
void scale_floats(float *to, const float *from, int64_t count, float factor, bool adds);
void rms_norm(float *to, const float *from, const Norm *norm, bool adds);
void apply_gate(float *to, const float *gate, const float *up, int64_t count, int64_t activation);

// In place: cap * tanh(value / cap)
void apply_softcap(float *values, int64_t count, float cap);

// Turns pairs that lie half of `size` apart. `angles` holds their cosines, then their sines.
void rotate(float *head, const float *angles, int64_t size);

// The `k` largest values' indices and scores, best first, and the lowest index on a tie. NaN anywhere is NaN first.
void find_top(const float *logits, int64_t count, int64_t k, int32_t *ids, float *scores);

// Turns `k` top logits into their probabilities.
void to_probabilities(const float *logits, int64_t count, int64_t k, float *scores);
