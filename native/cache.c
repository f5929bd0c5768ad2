#include "cache.h"

#include "pool.h"

static void position_head(float *head, const Norm *norm, const float *angles, int64_t rotary_size) {
    if (norm->weight) {
        rms_norm(head, head, norm);
    }
    rotate(head, angles, rotary_size);
}

static void store_key(Half *keys, const float *key, int64_t place, int64_t size) {
    Half *column = keys + (place / TILE * size * TILE) + (place % TILE);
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
        Half *line = values + (((start / TILE * BLOCK_SIZE) + place) * TILE);
        store_halves(line + (start % TILE), load(value + start));
    }
}

static void update_task(const void *context, int64_t task, int thread) {
    (void)thread;
    const Stage *stage = context;
    const Model *model = stage->model;
    const Layer *layer = &model->layers[stage->layer];
    int64_t size = model->head_size;
    int64_t group = model->heads / model->kv_heads;
    int64_t kv_head = task / stage->batch->row_count;
    int64_t index = task % stage->batch->row_count;
    const Row *row = &stage->batch->rows[index];
    const float *angles = stage->space->rope + (row->position * model->rotary_size);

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
    parallel_for(stage->space->pool, stage->model->kv_heads * stage->batch->row_count, update_task, stage);
}
