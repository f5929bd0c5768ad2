#include "quantise.h"

#include "formats.h"

// One INPUT_STEP of values, whatever the width of the registers.
typedef float StepFloats VECTOR(INPUT_STEP * sizeof(float));
typedef int32_t StepInts VECTOR(INPUT_STEP * sizeof(int32_t));
typedef int16_t StepWords VECTOR(INPUT_STEP * sizeof(int16_t));
typedef int8_t StepBytes VECTOR(INPUT_STEP * sizeof(int8_t));

static const float SMALLEST_PEAK = 1e-30F;  // so that a block of zeros has a scale

INLINE uint8_t *store_step(uint8_t *to, const StepInts *values, bool is_wide) {
    // A quad of weights is then split into its even and its odd bytes, so the inputs are stored in that order.
    if (is_wide) {
        StepWords words = __builtin_convertvector(*values, StepWords);
        // NOLINTNEXTLINE(readability-magic-numbers)
        *(StepWords *)to = __builtin_shufflevector(words, words, 0, 2, 1, 3, 4, 6, 5, 7, 8, 10, 9, 11, 12, 14, 13, 15);
        return to + sizeof(StepWords);
    }
    *(StepBytes *)to = __builtin_convertvector(*values, StepBytes);
    return to + sizeof(StepBytes);
}

// One group's values with AWQ's factors, and with zeros up to a whole step.
INLINE const float *prepare(const float *from, const float *factors, int64_t size, float *scratch) {
    if (!factors && size % INPUT_STEP == 0) {
        return from;
    }
    for (int64_t i = 0; i < round_up(size, INPUT_STEP); i += LANES) {
        Floats values = load_padded(from, i, size, 0.0F);
        store(scratch + i, factors ? values * load_padded(factors, i, size, 0.0F) : values);
    }
    return scratch;
}

INLINE void quantise_as(uint8_t *to, const float *from, const LinearOp *op, float *scratch, const int64_t block_size) {
    const Matrix shape = op->matrix;
    bool is_wide = HAS_WIDE_INPUTS && shape.has_byte_levels;
    float largest = is_wide ? INT16_MAX : INT8_MAX;
    for (int64_t group = 0; group < shape.inputs; group += shape.group_size) {
        const float *factors = op->input_scales ? op->input_scales + group : 0;
        const float *values = prepare(from + group, factors, shape.group_size, scratch);
        StepFloats sums = {0};
        for (int64_t block = 0; block < shape.group_size; block += block_size) {
            float peak = find_peak(values + block, block_size, SMALLEST_PEAK);
            float scale = peak * (1.0F / largest);
            float inverse = largest / peak;
            for (int64_t i = block; i < block + block_size; i += INPUT_STEP) {
                StepFloats biased = (*(const StepFloats *)(values + i) * inverse) + ROUNDING_BIAS;
                to = store_step(to, (const StepInts *)&biased, is_wide);
                sums += (biased - ROUNDING_BIAS) * scale;
            }
            *(float *)to = scale;
            to += sizeof(float);
        }
        Floats folded = {0};
        UNROLL for (int i = 0; i < INPUT_STEP; i += LANES) { folded += load((const float *)&sums + i); }
        *(float *)to = sum_lanes(folded) * (has_group_offsets(&shape) ? 1.0F : level_bias(&shape) - shape.zero_point);
        to += sizeof(float);
    }
}

// As constants, the usual sizes leave no loop within a block.
void quantise_row(uint8_t *to, const float *from, const LinearOp *op, float *scratch) {
    int64_t block_size = op->matrix.block_size;
    if (block_size == INPUT_STEP) {
        quantise_as(to, from, op, scratch, INPUT_STEP);
    } else if (block_size == 2 * INPUT_STEP) {
        quantise_as(to, from, op, scratch, 2 * INPUT_STEP);
    } else {
        quantise_as(to, from, op, scratch, block_size);
    }
}
