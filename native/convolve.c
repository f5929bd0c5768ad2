// A short causal convolution over each column. A row reads its ancestors, wherever those are kept.
#include "activations.h"
#include "pool.h"
#include "recurrent.h"

enum { TASK_COLUMNS = 256 };

static float *state_row(const ConvolveOp *op, const Recurrence *sequence, int64_t state_length, int64_t slot) {
    int64_t index = slot - state_length + op->taps - 1;
    return sequence->state + op->layer.state + (index * round_up(op->x.width, TILE));
}

// Before the first slot, that is the zeros that a state starts with.
static const float *input_at(const Job *job, const Recurrence *sequence, int64_t slot) {
    const ConvolveOp *op = job->op;
    if (slot >= sequence->num_cached) {
        return values_at(job->pass, op->x, sequence->first_row + slot - sequence->num_cached);
    }
    if (slot >= sequence->state_length) {
        return log_row(sequence, op->layer, sequence->state_length, slot);
    }
    return state_row(op, sequence, sequence->state_length, slot);
}

static void convolve_row(const Job *job, const Recurrence *sequence, int64_t index, int64_t start, int64_t end) {
    const ConvolveOp *op = job->op;
    const Row *row = &job->pass->rows[index];
    const float *inputs[MAX_TAPS];
    for (int64_t tap = 0; tap < op->taps; tap++) {
        int64_t position = row->position - (op->taps - 1 - tap);
        inputs[tap] = input_at(job, sequence, slot_at(job->pass->batch, row, position));
    }
    float *to = values_at(job->pass, op->output, index);
    for (int64_t i = start; i < end; i += LANES) {
        Floats sum = op->bias ? load_padded(op->bias, i, end, 0.0F) : splat(0.0F);
        for (int64_t tap = 0; tap < op->taps; tap++) {
            Floats weights = load_padded(op->weights + (tap * op->x.width), i, end, 0.0F);
            sum = multiply_add(load(inputs[tap] + i), weights, sum);
        }
        store_within(to, i, end, activate(sum, op->activation));
    }
}

// Inputs only ever move towards the front, so none is overwritten before it is read.
static void keep_inputs(const Job *job, const Recurrence *sequence, int64_t start, int64_t end) {
    const ConvolveOp *op = job->op;
    int64_t settled = sequence->settled;
    int64_t first = settled > sequence->state_length ? settled - (op->taps - 1) : sequence->num_cached;
    for (int64_t slot = first; slot < sequence->num_cached + sequence->row_count; slot++) {
        float *to =
            slot < settled ? state_row(op, sequence, settled, slot) : log_row(sequence, op->layer, settled, slot);
        scale_floats(to + start, input_at(job, sequence, slot) + start, end - start, 1.0F, false);
    }
}

static void convolve_task(const void *context, int64_t task, int thread) {
    (void)thread;
    const Job *job = context;
    const ConvolveOp *op = job->op;
    int64_t parts = divide_up(op->x.width, TASK_COLUMNS);
    const Recurrence *sequence = &job->pass->batch->recurrences[task / parts];
    int64_t start = task % parts * TASK_COLUMNS;
    int64_t end = min(start + TASK_COLUMNS, op->x.width);
    for (int64_t row = 0; row < sequence->row_count; row++) {
        convolve_row(job, sequence, sequence->first_row + row, start, end);
    }
    keep_inputs(job, sequence, start, end);
}

void convolve(const Pass *pass, const ConvolveOp *op) {
    Job job = {pass, op};
    int64_t tasks = pass->batch->recurrence_count * divide_up(op->x.width, TASK_COLUMNS);
    parallel_for(pass->space->pool, tasks, convolve_task, &job);
}
