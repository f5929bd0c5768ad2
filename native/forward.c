// The pass of a decoder, an Eagle3 head or DFlash, from token ids to the top logits.
#include <stdbool.h>

#include "attention.h"
#include "linear.h"
#include "pool.h"

typedef struct {
    Buffer to;
    Buffer from;
    const Norm *norm;
} Normalising;

static void norm_task(const void *context, int64_t row, int thread) {
    (void)thread;
    const Normalising *work = context;
    rms_norm(row_of(work->to, row), row_of(work->from, row), work->norm);
}

static void normalise(const Workspace *space, Buffer to, Buffer from, int64_t rows, const Norm *norm) {
    Normalising work = {to, from, norm};
    for_each_row(space->pool, rows, norm->width, norm_task, &work);
}

static Buffer from_column(Buffer buffer, int64_t column) { return (Buffer){buffer.data + column, buffer.stride}; }

static void copy_rows(Buffer to, Buffer from, int64_t rows, int64_t width) {
    for (int64_t row = 0; row < rows; row++) {
        copy_floats(row_of(to, row), row_of(from, row), width);
    }
}

static bool is_head(const Model *model) { return model->embedding_norm.weight != 0; }

static void embed_task(const void *context, int64_t row, int thread) {
    (void)thread;
    const Stage *stage = context;
    Buffer to = is_head(stage->model) ? stage->space->normed : stage->space->stream;
    float *values = row_of(to, row);
    read_weights(values, &stage->model->embedding, stage->batch->rows[row].token);
    for (int64_t i = 0; i < stage->model->hidden_size; i++) {
        values[i] *= stage->model->embedding_scale;
    }
}

static void gate_task(const void *context, int64_t row, int thread) {
    (void)thread;
    const Stage *stage = context;
    apply_gate(row_of(stage->space->gate_up, row), stage->model->intermediate_size, stage->model->uses_gelu != 0);
}

static void top_task(const void *context, int64_t row, int thread) {
    (void)thread;
    const Stage *stage = context;
    int64_t k = stage->batch->top_k;
    const float *logits = row_of(stage->space->logits, row);
    float *scores = stage->space->top_scores + (row * k);
    find_top(logits, stage->model->vocab_size, k, stage->space->top_ids + (row * k), scores);
    if (stage->batch->wants_probabilities) {
        to_probabilities(logits, stage->model->vocab_size, k, scores);
    }
}

static void write_taps(const Stage *stage, int64_t tap, Buffer from) {
    const Model *model = stage->model;
    for (int64_t i = 0; i < model->tap_count; i++) {
        if (model->taps[i] == tap) {
            Buffer to = from_column(stage->space->features, i * model->hidden_size);
            copy_rows(to, from, stage->batch->row_count, model->hidden_size);
        }
    }
}

static bool taps_after_last_layer(const Model *model) {
    for (int64_t i = 0; i < model->tap_count; i++) {
        if (model->taps[i] >= model->layer_count) {
            return true;
        }
    }
    return false;
}

// Moves the scored rows to the front, of the batch, the stream and one more buffer, and drops the others.
static void keep_scored_rows(Batch *batch, Buffer stream, int64_t stream_width, Buffer other, int64_t other_width) {
    for (int64_t row = 0; row < batch->scored_count; row++) {
        int64_t source = batch->scored[row];
        if (source != row) {
            batch->rows[row] = batch->rows[source];
            copy_floats(row_of(stream, row), row_of(stream, source), stream_width);
            copy_floats(row_of(other, row), row_of(other, source), other_width);
        }
    }
    batch->row_count = batch->scored_count;
}

static void project_qkv(const Stage *stage) {
    const Model *model = stage->model;
    const Workspace *space = stage->space;
    const Layer *layer = &model->layers[stage->layer];
    int64_t rows = stage->batch->row_count;
    Buffer normed = space->normed;
    if (is_head(model)) {  // it reads the embedding and the stream side by side
        normalise(space, normed, normed, rows, &model->embedding_norm);
        normed = from_column(normed, model->hidden_size);
    }
    normalise(space, normed, space->stream, rows, &layer->attention_norm);
    if (model->norms_residual) {
        copy_rows(space->stream, normed, rows, model->hidden_size);
    }
    linear(space, space->qkv, space->normed, cached_rows(stage->batch), layer->qkv, STORE);
}

static void add_normed_task(const void *context, int64_t row, int thread) {
    (void)thread;
    const Normalising *work = context;
    float *branch = row_of(work->from, row);
    float *stream = row_of(work->to, row);
    rms_norm(branch, branch, work->norm);
    for (int64_t i = 0; i < work->norm->width; i++) {
        stream[i] += branch[i];
    }
}

static void add_branch(const Workspace *space, Buffer inputs, int64_t rows, Linear weights, const Norm *norm) {
    if (!norm->weight) {
        linear(space, space->stream, inputs, rows, weights, ADD);
        return;
    }
    linear(space, space->normed, inputs, rows, weights, STORE);
    Normalising work = {space->stream, space->normed, norm};
    for_each_row(space->pool, rows, norm->width, add_normed_task, &work);
}

// Every layer reads the same context, so it stays in `normed`, after the rows that the layers overwrite.
static void read_context(const Stage *stage) {
    const Workspace *space = stage->space;
    const Batch *batch = stage->batch;
    Buffer to = from_row(space->normed, batch->row_count);
    normalise(space, to, from_row(space->stream, batch->row_count), batch->context_count, &stage->model->context_norm);
}

static void finish_layer(const Stage *stage) {
    const Workspace *space = stage->space;
    const Layer *layer = &stage->model->layers[stage->layer];
    int64_t rows = stage->batch->row_count;
    attend(stage);
    add_branch(space, space->attended, rows, layer->output, &layer->output_norm);
    normalise(space, space->normed, space->stream, rows, &layer->mlp_norm);
    linear(space, space->gate_up, space->normed, rows, layer->gate_up, STORE);
    for_each_row(space->pool, rows, stage->model->intermediate_size, gate_task, stage);
    add_branch(space, space->gate_up, rows, layer->down, &layer->down_norm);
}

void ovspec_forward(const Model *model, const Workspace *space, const Batch *batch) {
    uint32_t float_mode = set_float_mode();
    int64_t width = model->hidden_size;
    // Once the last layer has cached its keys and values, only the scored rows matter, unless a tap is to come.
    bool drops_rows_early = !taps_after_last_layer(model);
    Batch live = *batch;
    Stage stage = {model, space, &live, 0};

    for_each_row(space->pool, live.row_count, width, embed_task, &stage);
    if (live.context_count) {
        read_context(&stage);
    }
    for (; stage.layer < model->layer_count; stage.layer++) {
        write_taps(&stage, stage.layer, space->stream);
        project_qkv(&stage);
        update_cache(&stage);
        if (drops_rows_early && stage.layer == model->layer_count - 1) {
            keep_scored_rows(&live, space->stream, width, space->qkv, model->heads * model->head_size);
        }
        finish_layer(&stage);
    }
    write_taps(&stage, model->layer_count, space->stream);
    if (model->final_norm.weight) {
        normalise(space, space->normed, space->stream, live.row_count, &model->final_norm);
    } else {
        copy_rows(space->normed, space->stream, live.row_count, width);
    }
    write_taps(&stage, model->layer_count + 1, space->normed);
    if (!drops_rows_early) {
        keep_scored_rows(&live, space->stream, width, space->normed, width);
    }
    linear(space, space->logits, space->normed, live.row_count, model->lm_head, STORE);
    parallel_for(space->pool, live.row_count, top_task, &stage);
    restore_float_mode(float_mode);
}

void ovspec_project(const Linear *fc, const Norm *norms, int norm_count, const Workspace *space, int rows) {
    uint32_t float_mode = set_float_mode();
    Buffer tap = space->features;
    for (const Norm *norm = norms; norm < norms + norm_count; norm++) {
        normalise(space, tap, tap, rows, norm);
        tap = from_column(tap, norm->width);
    }
    linear(space, space->stream, space->features, rows, *fc, STORE);
    restore_float_mode(float_mode);
}
