// A pass is a loop over ops. Those that treat each row alone are here, as the task for one row.
#include "activations.h"
#include "attention.h"
#include "experts.h"
#include "linear.h"
#include "pool.h"
#include "recurrent.h"

static void embed_row(const void *context, int64_t row, int thread) {
    (void)thread;
    const Job *job = context;
    const EmbedOp *op = job->op;
    float *values = values_at(job->pass, op->output, row);
    read_weights(values, &op->matrix, job->pass->rows[row].token);
    scale_floats(values, values, op->output.width, op->scale, false);
}

static void image_row(const void *context, int64_t row, int thread) {
    (void)thread;
    const Job *job = context;
    const ImageOp *op = job->op;
    const float *given = image_row_of(job->pass, row);
    if (given) {
        scale_floats(values_at(job->pass, op->output, row), given + op->column, op->output.width, 1.0F, op->adds != 0);
    }
}

static void norm_row(const void *context, int64_t row, int thread) {
    (void)thread;
    const Job *job = context;
    const NormOp *op = job->op;
    float *to = values_at(job->pass, op->output, row);
    const float *from = values_at(job->pass, op->x, row);
    for (int64_t start = 0; start < op->output.width; start += op->norm.width) {
        rms_norm(to + start, from + start, &op->norm, op->adds != 0);
    }
}

static void rope_row(const void *context, int64_t row, int thread) {
    (void)thread;
    const Job *job = context;
    const RopeOp *op = job->op;
    float *heads = values_at(job->pass, op->output, row);
    for (int64_t start = 0; start < op->output.width; start += op->head_size) {
        rotate(heads + start, angles_at(job->pass, op->angles, row), op->angles.width);
    }
}

static void gate_row(const void *context, int64_t row, int thread) {
    (void)thread;
    const Job *job = context;
    const GateOp *op = job->op;
    const float *gate = values_at(job->pass, op->gate, row);
    const float *up = values_at(job->pass, op->up, row);
    float *to = values_at(job->pass, op->output, row);
    if (op->gate.width < op->up.width) {
        scale_floats(to, up, op->up.width, activate(splat(gate[0]), op->activation)[0], false);
    } else {
        apply_gate(to, gate, up, op->up.width, op->activation);
    }
}

static void copy_row(const void *context, int64_t row, int thread) {
    (void)thread;
    const Job *job = context;
    const CopyOp *op = job->op;
    const float *from = values_at(job->pass, op->x, row);
    scale_floats(values_at(job->pass, op->output, row), from, op->output.width, op->scale, op->adds != 0);
}

static void softcap_row(const void *context, int64_t row, int thread) {
    (void)thread;
    const Job *job = context;
    const SoftcapOp *op = job->op;
    apply_softcap(values_at(job->pass, op->output, row), op->output.width, op->cap);
}

static void top_row(const void *context, int64_t row, int thread) {
    (void)thread;
    const Job *job = context;
    const TopOp *op = job->op;
    const Workspace *space = job->pass->space;
    const Batch *batch = job->pass->batch;
    int64_t k = batch->top_k;
    int64_t count = batch->logit_tiles ? batch->logit_tile_count * TILE : op->logits.width;
    const float *logits = values_at(job->pass, op->logits, row);
    float *scores = space->top_scores + (row * k);
    find_top(logits, count, k, space->top_ids + (row * k), scores);
    if (batch->wants_probabilities) {
        to_probabilities(logits, count, k, scores);
    }
}

// Null for any other op.
static Task *row_task(const Op *op) {
    // clang-format off
    switch (op->kind) {
        case OP_EMBED:   return embed_row;
        case OP_IMAGE:   return image_row;
        case OP_NORM:    return norm_row;
        case OP_ROPE:    return rope_row;
        case OP_GATE:    return gate_row;
        case OP_COPY:    return copy_row;
        case OP_SOFTCAP: return softcap_row;
        case OP_TOP:     return top_row;
        case OP_MIX:     return mix_row;
        default:         return 0;
    }
    // clang-format on
}

static void keep_scored(const Pass *pass, const KeepScoredOp *op, Batch *batch) {
    for (int64_t row = 0; row < batch->scored_count; row++) {
        int64_t source = batch->scored[row];
        if (source == row) {
            continue;
        }
        batch->rows[row] = batch->rows[source];
        for (const Place *place = op->places; place < op->places + op->count; place++) {
            scale_floats(values_at(pass, *place, row), values_at(pass, *place, source), place->width, 1.0F, false);
        }
    }
    batch->row_count = batch->scored_count;
    batch->context_count = 0;
}

static Pass pass_of(const Op *op, const Workspace *space, const Batch *batch) {
    int64_t first = op->rows == ROWS_CONTEXT ? batch->row_count : 0;
    int64_t end = batch->row_count + (op->rows == ROWS_OWN ? 0 : batch->context_count);
    bool has_pairs = op->rows == ROWS_PAIRS;
    int64_t row_count = has_pairs ? batch->pair_count : end - first;
    return (Pass){space, batch, first ? batch->rows + first : batch->rows, first, row_count, has_pairs};
}

// Runs the first of these ops, or the first two together. Returns how many.
static int run_next(const Op *op, const Op *end, const Workspace *space, Batch *batch) {
    if (op->kind == OP_IMAGE && !space->image_rows.data) {
        return 1;
    }
    Pass pass = pass_of(op, space, batch);
    RowWork work = {row_task(op), {&pass, op->arguments}};
    const Op *next = op + 1;
    if (work.task && next < end && next->kind == OP_LINEAR && next->rows == op->rows) {
        linear(&pass, next->arguments, work);
        return 2;
    }
    if (work.task) {
        // Every such op starts with a place, whose width tells how much work a row is.
        for_each_row(space->pool, pass.row_count, ((const Place *)op->arguments)->width, work.task, &work.job);
        return 1;
    }
    // clang-format off
    switch (op->kind) {
        case OP_LINEAR:      linear(&pass, op->arguments, work);       break;
        case OP_CACHE:       update_cache(&pass, op->arguments);       break;
        case OP_ATTEND:      attend(&pass, op->arguments);             break;
        case OP_KEEP_SCORED: keep_scored(&pass, op->arguments, batch); break;
        case OP_ROUTE:       route(&pass, op->arguments, batch);       break;
        case OP_CONVOLVE:    convolve(&pass, op->arguments);           break;
        case OP_DELTA:       apply_delta_rule(&pass, op->arguments);   break;
        default:             break;
    }
    // clang-format on
    return 1;
}

void ovspec_run(const Op *ops, int count, const Workspace *space, const Batch *batch) {
    uint32_t float_mode = set_float_mode();
    Batch live = *batch;
    for (const Op *op = ops; op < ops + count;) {
        op += run_next(op, ops + count, space, &live);
    }
    restore_float_mode(float_mode);
}
