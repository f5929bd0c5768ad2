#include "cache.h"

#include "pool.h"

static void position_head(float *head, const Norm *norm, const float *angles, int64_t rotary_size) {
    if (norm->weight) {
        rms_norm(head, head, norm);
    }
    if (angles) {
        rotate(head, angles, rotary_size);
    }
}

// Within one head of a block: the first dimension of a place's key, whose others follow TILE apart.
static int64_t key_index(int64_t place, int64_t size) { return (place / TILE * size * TILE) + (place % TILE); }

// Likewise, one dimension of a place's value.
static int64_t value_index(int64_t place, int64_t dimension) {
    return (((dimension / TILE * BLOCK_SIZE) + place) * TILE) + (dimension % TILE);
}

static void store_key(Half *keys, const float *key, int64_t place, int64_t size) {
    Half *column = keys + key_index(place, size);
    for (int64_t start = 0; start < size; start += LANES) {
        Half halves[LANES];
        store_halves(halves, load(key + start));
        for (int64_t lane = 0; lane < min(LANES, size - start); lane++) {
            column[(start + lane) * TILE] = halves[lane];
        }
    }
}

// The padding gets whatever follows the value in its row. It reaches only outputs that are dropped.
static void store_value(Half *values, const float *value, int64_t place, int64_t size) {
    for (int64_t start = 0; start < size; start += LANES) {
        store_halves(values + value_index(place, start), load(value + start));
    }
}

static const float *angles_of(const Stage *stage, const Row *row) {
    const Model *model = stage->model;
    int64_t rope = model->layers[stage->layer].rope;
    return rope < 0 ? 0 : stage->space->rope + (((row->position * model->rope_count) + rope) * model->rotary_size);
}

static void update_task(const void *context, int64_t task, int thread) {
    (void)thread;
    const Stage *stage = context;
    const Model *model = stage->model;
    const Layer *layer = &model->layers[stage->layer];
    int64_t size = model->head_size;
    int64_t group = model->heads / model->kv_heads;
    int64_t kv_head = task / cached_rows(stage->batch);
    int64_t index = task % cached_rows(stage->batch);
    const Row *row = &stage->batch->rows[index];
    const float *angles = angles_of(stage, row);

    float *queries = row_of(stage->space->qkv, index);
    float *key = queries + ((model->heads + kv_head) * size);
    const float *value = key + (model->kv_heads * size);
    for (int64_t head = kv_head * group; head < (kv_head + 1) * group; head++) {
        position_head(queries + (head * size), &layer->query_norm, angles, model->rotary_size);
    }
    position_head(key, &layer->key_norm, angles, model->rotary_size);
    store_key(keys_of(stage, row, kv_head, row->slot), key, row->slot % BLOCK_SIZE, size);
    store_value(values_of(stage, row, kv_head, row->slot), value, row->slot % BLOCK_SIZE, size);
}

void update_cache(const Stage *stage) {
    parallel_for(stage->space->pool, stage->model->kv_heads * cached_rows(stage->batch), update_task, stage);
}

typedef struct {
    const Model *model;
    const Workspace *space;
    const int32_t *pairs;
    int64_t count;
} Moving;

static void move_place(const Model *model, Half *to, int64_t to_place, const Half *from, int64_t from_place) {
    int64_t size = model->head_size;
    for (int64_t i = 0; i < size; i++) {
        to[key_index(to_place, size) + (i * TILE)] = from[key_index(from_place, size) + (i * TILE)];
    }
    int64_t values = BLOCK_SIZE * size;
    for (int64_t start = 0; start < size; start += TILE) {
        Half *restrict to_line = to + values + value_index(to_place, start);
        const Half *restrict from_line = from + values + value_index(from_place, start);
        UNROLL for (int i = 0; i < TILE; i++) { to_line[i] = from_line[i]; }
    }
}

static void move_task(const void *context, int64_t layer, int thread) {
    (void)thread;
    const Moving *work = context;
    for (int64_t kv_head = 0; kv_head < work->model->kv_heads; kv_head++) {
        int64_t offset = head_offset(work->model, layer, kv_head);
        for (const int32_t *pair = work->pairs; pair < work->pairs + (2 * work->count); pair += 2) {
            const Half *from = work->space->blocks[pair[0] / BLOCK_SIZE] + offset;
            Half *to = work->space->blocks[pair[1] / BLOCK_SIZE] + offset;
            move_place(work->model, to, pair[1] % BLOCK_SIZE, from, pair[0] % BLOCK_SIZE);
        }
    }
}

void ovspec_move_slots(const Model *model, const Workspace *space, const int32_t *pairs, int count) {
    Moving work = {model, space, pairs, count};
    parallel_for(space->pool, model->layer_count, move_task, &work);
}
