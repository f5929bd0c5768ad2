#include "quantise.h"

// One INPUT_STEP of values, whatever the width of the registers.
typedef float StepFloats VECTOR(INPUT_STEP * sizeof(float));
typedef int32_t StepInts VECTOR(INPUT_STEP * sizeof(int32_t));
typedef int16_t StepWords VECTOR(INPUT_STEP * sizeof(int16_t));
typedef int8_t StepBytes VECTOR(INPUT_STEP * sizeof(int8_t));

static const float SMALLEST_PEAK = 1e-30F;  // so that a block of zeros has a scale

// The largest magnitude. As integers, magnitudes keep their order and NaN is above all, so NaN reaches the output.
INLINE float find_peak(const float *values, int64_t count) {
    StepInts peaks = (StepInts)(SMALLEST_PEAK - (StepFloats){0});
    for (int64_t i = 0; i < count; i += INPUT_STEP) {
        peaks = __builtin_elementwise_max(peaks, *(const StepInts *)(values + i) & INT32_MAX);
    }
    union {
        int32_t bits;
        float value;
    } peak = {__builtin_reduce_max(peaks)};
    return peak.value;
}

// A word of weights is split into its even and its odd values, so the inputs are stored in that order too.
INLINE uint8_t *store_step(uint8_t *to, const StepInts *values, bool is_wide, bool is_for_nibbles) {
    // NOLINTBEGIN(readability-magic-numbers)
    if (is_wide) {
        StepWords words = __builtin_convertvector(*values, StepWords);
        *(StepWords *)to = __builtin_shufflevector(words, words, 0, 2, 1, 3, 4, 6, 5, 7, 8, 10, 9, 11, 12, 14, 13, 15);
        return to + sizeof(StepWords);
    }
    StepBytes bytes = __builtin_convertvector(*values, StepBytes);
    if (is_for_nibbles) {
        bytes = __builtin_shufflevector(bytes, bytes, 0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
    }
    // NOLINTEND(readability-magic-numbers)
    *(StepBytes *)to = bytes;
    return to + sizeof(StepBytes);
}

// The values with AWQ's factors, and zeros after them. A group that is not whole blocks reads on into the next one,
// which changes nothing: the weights there are the zero point.
static const float *prepare(const float *from, const Matrix *matrix, float *scratch) {
    int64_t inputs = matrix->inputs;
    const float *factors = matrix->input_scales;
    if (!factors && matrix->group_size % matrix->block_size == 0) {
        return from;
    }
    for (int64_t i = 0; i < inputs; i++) {
        scratch[i] = factors ? from[i] * factors[i] : from[i];
    }
    for (int64_t i = 0; i < matrix->block_size; i += LANES) {
        store(scratch + inputs + i, splat(0.0F));
    }
    return scratch;
}

void quantise_row(uint8_t *to, const float *from, const Matrix *matrix, float *scratch) {
    const Matrix shape = *matrix;
    bool is_wide = has_wide_inputs(&shape);
    float largest = is_wide ? INT16_MAX : INT8_MAX;
    const float *values = prepare(from, &shape, scratch);
    for (int64_t group = 0; group < shape.inputs; group += shape.group_size) {
        StepFloats sums = {0};
        for (int64_t block = group; block < group + shape.group_size; block += shape.block_size) {
            float peak = find_peak(values + block, shape.block_size);
            float scale = peak * (1.0F / largest);
            float inverse = largest / peak;
            for (int64_t i = block; i < block + shape.block_size; i += INPUT_STEP) {
                StepFloats biased = (*(const StepFloats *)(values + i) * inverse) + ROUNDING_BIAS;
                to = store_step(to, (const StepInts *)&biased, is_wide, shape.bits < __CHAR_BIT__);
                sums += (biased - ROUNDING_BIAS) * scale;
            }
            *(float *)to = scale;
            to += sizeof(float);
        }
        Floats folded = {0};
        UNROLL for (int i = 0; i < INPUT_STEP; i += LANES) { folded += load((const float *)&sums + i); }
        *(float *)to = sum_lanes(folded);
        to += sizeof(float);
    }
}
