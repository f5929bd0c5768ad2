// The gated delta rule. A task is one head of one sequence, whose state stays in the CPU's cache over all its rows.
//
// A row's output needs only the state before it. So a draft that has no children never writes a state, and the others
// write to a copy.
#include "activations.h"
#include "pool.h"
#include "recurrent.h"

typedef struct {
    const Pass *pass;
    const DeltaOp *op;
    const Recurrence *sequence;
    int64_t index;
    int64_t value_size;
    int64_t padded_size;  // of a value
    float *state;
    // In the thread's scratch:
    float *copy;        // of the state, after it has read the logged rows down to...
    int64_t copy_end;   // ...the one before this position,
    int64_t copy_slot;  // which is in this slot
    float *query;
    float *spare_entry;  // for a row that needs no place in the log
} Head;

static int64_t entry_floats(const Head *head) { return head->padded_size + round_up(head->op->key_size + 1, TILE); }

static float *entry_at(const Head *head, int64_t first_slot, int64_t slot) {
    return log_row(head->sequence, head->op->layer, first_slot, slot) + (head->index * entry_floats(head));
}

// to = decay * from + outer(key, correction)
static void read_entry(const Head *head, float *to, const float *from, const float *entry) {
    const int64_t key_size = head->op->key_size;
    const float *key = entry + head->padded_size;
    const float decay = key[key_size];
    for (int64_t column = 0; column < head->padded_size; column += TILE) {
        Floats corrections[TILE_VECTORS];
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) { corrections[v] = load(entry + column + (v * LANES)); }
        for (int64_t i = 0; i < key_size; i++, from += TILE, to += TILE) {
            Floats factor = splat(key[i]);
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
                store(to + (v * LANES), multiply_add(factor, corrections[v], load(from + (v * LANES)) * decay));
            }
        }
    }
}

static float dot(const float *first, const float *second, int64_t count) {
    Floats sums = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        sums = multiply_add(load_padded(first, i, count, 0.0F), load_padded(second, i, count, 0.0F), sums);
    }
    return sum_lanes(sums);
}

static void scale_to_length(float *to, const float *from, int64_t count, float length) {
    const float epsilon = 1e-6F;
    scale_floats(to, from, count, length / __builtin_sqrtf(dot(from, from, count) + epsilon), false);
}

// log(1 + e^x), as max(x, 0) + 2 * atanh(z). Here z is at most a third, so the series is short.
static float softplus(float x) {
    const int last_power = 15;
    float small = exponential(splat(-__builtin_fabsf(x)))[0];
    float z = small / (1.0F + 1.0F + small);
    float series = 0.0F;
    UNROLL for (int power = last_power; power > 0; power -= 2) { series = (series * z * z) + (1.0F / (float)power); }
    return (x > 0 ? x : 0.0F) + ((z + z) * series);
}

// Writes the row's output and its entry, from the state before it.
static void compute_row(const Head *head, int64_t row, const float *state, float *entry) {
    const Pass *pass = head->pass;
    const DeltaOp *op = head->op;
    const int64_t key_size = op->key_size;
    const int64_t size = head->value_size;
    int64_t key_heads = op->keys.width / key_size;
    int64_t key_head = op->cycles_keys ? head->index % key_heads : head->index * key_heads / op->decays.width;
    float *key = entry + head->padded_size;
    const float *query = head->query;
    scale_to_length(key, values_at(pass, op->keys, row) + (key_head * key_size), key_size, 1.0F);
    scale_to_length(head->query, values_at(pass, op->queries, row) + (key_head * key_size), key_size,
                    1.0F / __builtin_sqrtf((float)key_size));
    float step = softplus(values_at(pass, op->decays, row)[head->index] + op->decay_biases[head->index]);
    float decay = exponential(splat(op->decay_rates[head->index] * step))[0];
    Floats strength = activate(splat(values_at(pass, op->strengths, row)[head->index]), ACTIVATION_SIGMOID);
    float overlap = dot(key, query, key_size);
    key[key_size] = decay;

    const float *value = values_at(pass, op->values, row) + (head->index * size);
    float *output = values_at(pass, op->output, row) + (head->index * size);
    for (int64_t column = 0; column < size; column += TILE) {
        Floats for_key[TILE_VECTORS] = {0};
        Floats for_query[TILE_VECTORS] = {0};
        for (int64_t i = 0; i < key_size; i++, state += TILE) {
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
                for_key[v] = multiply_add(load(state + (v * LANES)), splat(key[i]), for_key[v]);
                for_query[v] = multiply_add(load(state + (v * LANES)), splat(query[i]), for_query[v]);
            }
        }
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
            int64_t at = column + (v * LANES);
            Floats correction = (load_padded(value, at, size, 0.0F) - (for_key[v] * decay)) * strength;
            store(entry + at, correction);
            store_within(output, at, size, multiply_add(correction, splat(overlap), for_query[v] * decay));
        }
    }
}

// The copy goes on from where it is if that is among the row's ancestors, and otherwise starts again from the state.
static const float *state_before(Head *head, const Row *row) {
    const Batch *batch = head->pass->batch;
    int64_t settled = head->sequence->settled;
    bool goes_on = settled < head->copy_end && head->copy_end <= row->position &&
                   slot_at(batch, row, head->copy_end - 1) == head->copy_slot;
    const float *from = goes_on ? head->copy : head->state;
    for (int64_t position = goes_on ? head->copy_end : settled; position < row->position; position++) {
        head->copy_slot = slot_at(batch, row, position);
        head->copy_end = position + 1;
        read_entry(head, head->copy, from, entry_at(head, settled, head->copy_slot));
        from = head->copy;
    }
    return from;
}

static void head_task(const void *context, int64_t task, int thread) {
    const Job *job = context;
    const DeltaOp *op = job->op;
    int64_t heads = op->decays.width;
    const Recurrence *sequence = &job->pass->batch->recurrences[task / heads];
    Head head = {.pass = job->pass, .op = op, .sequence = sequence, .index = task % heads};
    head.value_size = op->values.width / heads;
    head.padded_size = round_up(head.value_size, TILE);
    int64_t state_floats = op->key_size * head.padded_size;
    head.state = sequence->state + op->layer.state + (head.index * state_floats);
    head.copy = row_of(job->pass->space->scratch, thread);
    head.spare_entry = head.copy + state_floats;
    head.query = head.spare_entry + entry_floats(&head);

    for (int64_t slot = sequence->state_length; slot < min(sequence->settled, sequence->num_cached); slot++) {
        read_entry(&head, head.state, head.state, entry_at(&head, sequence->state_length, slot));
    }
    for (int64_t index = sequence->first_row; index < sequence->first_row + sequence->row_count; index++) {
        const Row *row = &job->pass->rows[index];
        if (row->slot < sequence->settled) {
            compute_row(&head, index, head.state, head.spare_entry);
            read_entry(&head, head.state, head.state, head.spare_entry);
        } else {
            compute_row(&head, index, state_before(&head, row), entry_at(&head, sequence->settled, row->slot));
        }
    }
}

void apply_delta_rule(const Pass *pass, const DeltaOp *op) {
    Job job = {pass, op};
    parallel_for(pass->space->pool, pass->batch->recurrence_count * op->decays.width, head_task, &job);
}
