// Pairs are sorted by expert, so a pass reads each expert once. A row's pairs are added in its router's order, so the
// other rows cannot change its sum.
#include "experts.h"

#include "activations.h"
#include "pool.h"

// The best experts by their sigmoid plus a bias, and their sigmoids without it.
static void choose_by_sigmoid(const RouteOp *op, const float *scores, int32_t *ids, float *weights, float *scratch) {
    int64_t count = op->scores.width;
    for (int64_t i = 0; i < count; i += LANES) {
        Floats bias = op->score_bias ? load_padded(op->score_bias, i, count, 0.0F) : splat(0.0F);
        store(scratch + i, activate(load(scores + i), ACTIVATION_SIGMOID) + bias);
    }
    find_top(scratch, count, op->top_k, ids, weights);
    for (int64_t k = 0; k < op->top_k; k++) {
        weights[k] = activate(splat(scores[ids[k]]), ACTIVATION_SIGMOID)[0];
    }
}

static void choose_task(const void *context, int64_t row, int thread) {
    const Job *job = context;
    const RouteOp *op = job->op;
    const Workspace *space = job->pass->space;
    const float *scores = values_at(job->pass, op->scores, row);
    int32_t ids[MAX_TOP_K];
    float weights[MAX_TOP_K];
    if (op->uses_sigmoid) {
        choose_by_sigmoid(op, scores, ids, weights, row_of(space->scratch, thread));
    } else {
        find_top(scores, op->scores.width, op->top_k, ids, weights);
        to_probabilities(scores, op->scores.width, op->top_k, weights);
    }
    float total = 0.0F;
    for (int64_t k = 0; k < op->top_k; k++) {
        total += weights[k];
    }
    for (int64_t k = 0; k < op->top_k; k++) {
        float weight = op->normalises ? weights[k] / total : weights[k];
        float scale = op->expert_scales ? op->expert_scales[ids[k]] : 1.0F;
        space->choices[(row * op->top_k) + k] = (Choice){ids[k], 0, weight * scale};
    }
}

// A counting sort, which gives each choice its pair. Returns the number of groups.
static int64_t sort_by_expert(const Workspace *space, int64_t experts, int64_t pairs) {
    int32_t *next_pairs = space->expert_pairs;
    for (int64_t expert = 0; expert < experts; expert++) {
        next_pairs[expert] = 0;
    }
    for (int64_t i = 0; i < pairs; i++) {
        next_pairs[space->choices[i].expert]++;
    }
    int64_t groups = 0;
    int32_t first = 0;
    for (int32_t expert = 0; expert < experts; expert++) {
        int32_t left = next_pairs[expert];
        next_pairs[expert] = first;
        while (left > 0) {
            int32_t count = (int32_t)divide_up(left, divide_up(left, MAX_TASK_ROWS));
            space->groups[groups++] = (Group){expert, first, count};
            first += count;
            left -= count;
        }
    }
    for (int64_t i = 0; i < pairs; i++) {
        space->choices[i].pair = next_pairs[space->choices[i].expert]++;
    }
    return groups;
}

static void spread_task(const void *context, int64_t row, int thread) {
    (void)thread;
    const Job *job = context;
    const RouteOp *op = job->op;
    const Choice *choices = job->pass->space->choices + (row * op->top_k);
    const float *from = values_at(job->pass, op->x, row);
    for (int64_t k = 0; k < op->top_k; k++) {
        scale_floats(values_at(job->pass, op->output, choices[k].pair), from, op->x.width, 1.0F, false);
    }
}

void route(const Pass *pass, const RouteOp *op, Batch *batch) {
    Job job = {pass, op};
    Pool *pool = pass->space->pool;
    for_each_row(pool, pass->row_count, op->scores.width * op->top_k, choose_task, &job);
    batch->pair_count = pass->row_count * op->top_k;
    batch->group_count = sort_by_expert(pass->space, op->scores.width, batch->pair_count);
    for_each_row(pool, pass->row_count, op->x.width * op->top_k, spread_task, &job);
}

void mix_row(const void *context, int64_t row, int thread) {
    (void)thread;
    const Job *job = context;
    const MixOp *op = job->op;
    const Choice *choices = job->pass->space->choices + (row * op->top_k);
    Buffer pairs = buffer_of(job->pass, op->x);
    float *to = values_at(job->pass, op->output, row);
    for (int64_t i = 0; i < op->output.width; i += LANES) {
        Floats sum = {0};
        for (int64_t k = 0; k < op->top_k; k++) {
            sum = multiply_add(load(row_of(pairs, choices[k].pair) + i), splat(choices[k].weight), sum);
        }
        sum *= op->scale;
        store_within(to, i, op->output.width, op->adds ? load(to + i) + sum : sum);
    }
}
