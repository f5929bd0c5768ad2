#include "activations.h"

// A vector of the values from `at` on, with `padding` in the lanes beyond `count`.
INLINE Floats load_padded(const float *values, int64_t at, int64_t count, float padding) {
    if (at + LANES <= count) {
        return load(values + at);
    }
    Floats last = splat(padding);
    for (int lane = 0; at + lane < count; lane++) {
        last[lane] = values[at + lane];
    }
    return last;
}

void rms_norm(float *to, const float *from, const Norm *norm) {
    int64_t width = norm->width;
    const float *weight = norm->weight;
    Floats squares = {0};
    for (int64_t i = 0; i < width; i += LANES) {
        Floats values = load_padded(from, i, width, 0.0F);
        squares = multiply_add(values, values, squares);
    }
    float factor = 1.0F / __builtin_sqrtf((sum_lanes(squares) / (float)width) + norm->epsilon);
    for (int64_t i = 0; i < width; i++) {
        to[i] = from[i] * factor * weight[i];
    }
}

// GELU in its tanh form is x times the sigmoid of this, as SiLU is x times the sigmoid of x.
INLINE Floats gelu_argument(Floats x) {
    const float linear = 1.5957691216F;  // 2 * sqrt(2 / pi)
    const float cubic = 0.044715F;
    return linear * x * (1.0F + (cubic * x * x));
}

void apply_gate(float *gate_up, int64_t width, bool uses_gelu) {
    // The last store can run into the first values of `up`, which have been read by then.
    for (int64_t i = 0; i < width; i += LANES) {
        Floats gate = load(gate_up + i);
        Floats argument = uses_gelu ? gelu_argument(gate) : gate;
        store(gate_up + i, gate / (1.0F + exponential(-argument)) * load(gate_up + width + i));
    }
}

void rotate(float *head, const float *angles, int64_t size) {
    int64_t half = size / 2;
    float *restrict first = head;
    float *restrict second = head + half;
#pragma clang loop vectorize_width(LANES) interleave_count(1)
    for (int64_t i = 0; i < half; i++) {
        float x = first[i];
        float y = second[i];
        first[i] = (x * angles[i]) - (y * angles[half + i]);
        second[i] = (y * angles[i]) + (x * angles[half + i]);
    }
}

static void insert_top(int32_t id, float score, int64_t k, int32_t *ids, float *scores) {
    int64_t place = k - 1;
    for (; place > 0 && scores[place - 1] < score; place--) {
        ids[place] = ids[place - 1];
        scores[place] = scores[place - 1];
    }
    ids[place] = id;
    scores[place] = score;
}

void find_top(const float *logits, int64_t count, int64_t k, int32_t *ids, float *scores) {
    for (int64_t place = 0; place < k; place++) {
        ids[place] = 0;
        scores[place] = -__builtin_inff();
    }
    for (int64_t at = 0; at < count; at += LANES) {
        Floats values = load_padded(logits, at, count, -__builtin_inff());
        if (__builtin_reduce_and(values <= scores[k - 1])) {
            continue;
        }
        for (int lane = 0; lane < LANES; lane++) {
            if (__builtin_isnan(values[lane])) {
                scores[0] = values[lane];
                return;
            }
            if (values[lane] > scores[k - 1]) {
                insert_top((int32_t)(at + lane), values[lane], k, ids, scores);
            }
        }
    }
}

void to_probabilities(const float *logits, int64_t count, int64_t k, float *scores) {
    float peak = scores[0];
    Floats sums = {0};
    for (int64_t at = 0; at < count; at += LANES) {
        sums += exponential(load_padded(logits, at, count, -__builtin_inff()) - peak);
    }
    float total = sum_lanes(sums);
    for (int64_t place = 0; place < k; place++) {
        scores[place] = exponential(splat(scores[place] - peak))[0] / total;
    }
}
