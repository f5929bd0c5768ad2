#include "cache.h"

#include "activations.h"
#include "pool.h"

static void position_head(float *head, const Norm *norm, const float *angles, int64_t rotary_size) {
    if (norm->weight) {
        rms_norm(head, head, norm, false);
    }
    if (rotary_size) {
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

static void update_task(const void *context, int64_t task, int thread) {
    (void)thread;
    const Job *job = context;
    const Pass *pass = job->pass;
    const CacheOp *op = job->op;
    int64_t size = op->layer.head_size;
    int64_t kv_head = task / pass->row_count;
    int64_t index = task % pass->row_count;
    const Row *row = &pass->rows[index];

    int64_t group_width = op->queries.width / op->layer.kv_heads;
    float *queries = values_at(pass, op->queries, index) + (kv_head * group_width);
    const float *query_angles = angles_at(pass, op->query_angles, index);
    for (float *query = queries; query < queries + group_width; query += size) {
        position_head(query, &op->query_norm, query_angles, op->query_angles.width);
    }
    float *key = values_at(pass, op->keys, index) + (kv_head * size);
    position_head(key, &op->key_norm, angles_at(pass, op->key_angles, index), op->key_angles.width);

    const float *value = values_at(pass, op->values, index) + (kv_head * size);
    KvHead head = kv_head_of(pass, &op->layer, kv_head);
    store_key(keys_of(&head, row, row->slot), key, row->slot % BLOCK_SIZE, size);
    store_value(values_of(&head, row, row->slot), value, row->slot % BLOCK_SIZE, size);
}

void update_cache(const Pass *pass, const CacheOp *op) {
    Job job = {pass, op};
    parallel_for(pass->space->pool, op->layer.kv_heads * pass->row_count, update_task, &job);
}

typedef struct {
    const KvLayer *layers;
    const Workspace *space;
    const int32_t *pairs;
    int64_t count;
} Moving;

static void move_place(int64_t size, Half *to, int64_t to_place, const Half *from, int64_t from_place) {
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

static void move_task(const void *context, int64_t index, int thread) {
    (void)thread;
    const Moving *work = context;
    const KvLayer *layer = &work->layers[index];
    Half *const *blocks = blocks_of(work->space, layer);
    for (int64_t kv_head = 0; kv_head < layer->kv_heads; kv_head++) {
        int64_t offset = head_offset(layer, kv_head);
        for (const int32_t *pair = work->pairs; pair < work->pairs + (2 * work->count); pair += 2) {
            const Half *from = blocks[pair[0] / BLOCK_SIZE] + offset;
            Half *to = blocks[pair[1] / BLOCK_SIZE] + offset;
            move_place(layer->head_size, to, pair[1] % BLOCK_SIZE, from, pair[0] % BLOCK_SIZE);
        }
    }
}

void ovspec_move_slots(const KvLayer *layers, int layer_count, const Workspace *space, const int32_t *pairs,
                       int count) {
    Moving work = {layers, space, pairs, count};
    parallel_for(space->pool, layer_count, move_task, &work);
}
