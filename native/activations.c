#include "activations.h"

void scale_floats(float *to, const float *from, int64_t count, float factor, bool adds) {
    for (int64_t i = 0; i < count; i += LANES) {
        Floats values = load(from + i) * factor;
        store_within(to, i, count, adds ? load(to + i) + values : values);
    }
}

void rms_norm(float *to, const float *from, const Norm *norm, bool adds) {
    int64_t width = norm->width;
    const float *weight = norm->weight;
    Floats squares = {0};
    for (int64_t i = 0; i < width; i += LANES) {
        Floats values = load_padded(from, i, width, 0.0F);
        squares = multiply_add(values, values, squares);
    }
    float factor = 1.0F / __builtin_sqrtf((sum_lanes(squares) / (float)width) + norm->epsilon);
    for (int64_t i = 0; i < width; i += LANES) {
        Floats values = load(from + i) * factor * load_padded(weight, i, width, 0.0F);
        store_within(to, i, width, adds ? load(to + i) + values : values);
    }
}

// The constants are gpt-oss's.
INLINE Floats clamped_swiglu(Floats gate, Floats up) {
    const float limit = 7.0F;
    const float steepness = 1.702F;
    gate = blend(gate > limit, splat(limit), gate);
    up = blend(up > limit, splat(limit), blend(up < -limit, splat(-limit), up));
    return times_sigmoid(gate, steepness * gate) * (up + 1.0F);
}

enum { GATE_PREFETCH = 512 };  // floats ahead, since a prefill's rows have left the cache

void apply_gate(float *to, const float *gate, const float *up, int64_t count, int64_t activation) {
    for (int64_t i = 0; i < count; i += LANES) {
        __builtin_prefetch(gate + i + GATE_PREFETCH);
        __builtin_prefetch(up + i + GATE_PREFETCH);
        Floats x = load(gate + i);
        bool is_clamped = activation == ACTIVATION_CLAMPED_SILU;
        Floats gated = is_clamped ? clamped_swiglu(x, load(up + i)) : activate(x, activation) * load(up + i);
        store_within(to, i, count, gated);
    }
}

void apply_softcap(float *values, int64_t count, float cap) {
    for (int64_t i = 0; i < count; i += LANES) {
        Floats x = load(values + i) / cap;
        Floats growth = exponential(x + x);
        store_within(values, i, count, cap * ((growth - 1.0F) / (growth + 1.0F)));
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
