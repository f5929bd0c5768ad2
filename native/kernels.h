// What Python sees: ovspec/backends/kernels/abi.py mirrors these structs. The kernels allocate nothing and check
// nothing. Python owns all memory, and checks every size and index before a call.
#pragma once

#include "vector.h"

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

enum { ABI_VERSION = 3 };  // raise it here and in abi.py with any change to this file or to a layout in memory
enum { BLOCK_SIZE = 32 };  // slots in a block of the KV cache
enum { QUERY_TILE = 6 };   // queries that share each load of a key or value
enum { INPUT_STEP = 16 };  // inputs that are quantised and multiplied together
enum { MAX_THREADS = 256 };

typedef struct Pool Pool;

// Rows of floats. Each has a spare TILE after its last column, which a store may overwrite.
typedef struct {
    float *data;
    int64_t stride;
} Buffer;

// Weights in tiles of TILE outputs, each of them one sequential read. ovspec/backends/kernels/packing.py has the
// layout.
typedef struct {
    const uint8_t *tiles;
    const float *bias;          // or null
    const float *input_scales;  // AWQ's factor for each input, or null
    int64_t bits;               // 4 or 8, or 16 for FP16
    int64_t inputs;
    int64_t outputs;
    int64_t group_size;  // inputs that share a weight's scale and zero point
    int64_t block_size;  // inputs that share an activation's scale; a group is padded to whole blocks
} Matrix;

// Matrices with one input, whose outputs lie side by side. Those that are stored alike have been joined.
typedef struct {
    const Matrix *parts;
    int64_t count;
} Linear;

typedef struct {
    const float *weight;  // null where there is no norm
    int64_t width;
    float epsilon;
} Norm;

typedef struct {
    Norm attention_norm;
    Linear qkv;
    Norm query_norm;
    Norm key_norm;
    Linear output;
    Norm output_norm;  // Gemma normalises each branch again before it joins the stream
    Norm mlp_norm;
    Linear gate_up;
    Linear down;
    Norm down_norm;
    int64_t rope;    // which of the model's rotary embeddings it has, or -1 for none
    int64_t window;  // the positions that a row sees, its own included
    // These two matter only to a lookahead's rows.
    int64_t is_causal;
    int64_t window_ends_at_anchor;  // it then counts the positions before the anchor
} Layer;

typedef struct {
    Matrix embedding;
    const Layer *layers;
    int64_t layer_count;
    Norm final_norm;
    Linear lm_head;
    int64_t hidden_size;
    int64_t intermediate_size;
    int64_t vocab_size;
    int64_t heads;
    int64_t kv_heads;
    int64_t head_size;
    int64_t rotary_size;
    int64_t rope_count;
    int64_t uses_gelu;  // in place of SiLU
    float embedding_scale;
    float attention_scale;
    Norm context_norm;  // only DFlash has it
    // Only an Eagle3 head has this norm. Its stream starts as the caller's hidden states, beside the embedding.
    Norm embedding_norm;
    int64_t norms_residual;  // whether the head's stream goes on from its normalised value
    // The layers whose inputs are written out. `layer_count` is the last one's output; one more, the final norm's.
    const int32_t *taps;
    int64_t tap_count;
} Model;

// One token of a pass. It attends to the slots before `trunk`, and then to its branch, which ends with its own slot.
// In a chain, a slot is a position and the branch is empty. The rows of a lookahead, which is DFlash's block, see each
// other: their trunk ends after the last of them.
typedef struct {
    int32_t token;
    int32_t position;
    int32_t slot;
    int32_t trunk;
    int32_t table;   // where its sequence's block table starts in `indices`
    int32_t branch;  // where its branch's slots start in `indices`
    int32_t anchor;  // the first position of its lookahead
} Row;

// Memory that lasts from pass to pass.
typedef struct {
    Pool *pool;
    Half *const *blocks;  // of the KV cache, by number
    const float *rope;    // for each position and rotary embedding: the cosines, then the sines
    Buffer stream;
    Buffer normed;
    Buffer qkv;
    Buffer attended;
    Buffer gate_up;
    Buffer quantised;
    Buffer features;
    Buffer logits;
    Buffer scratch;        // a row for each thread
    int32_t *query_tiles;  // room for one more than a pass has queries
    int32_t *top_ids;      // for each scored row, best first
    float *top_scores;
} Workspace;

typedef struct {
    Row *rows;  // a sequence's are together. The pass overwrites them
    int64_t row_count;
    int64_t context_count;  // DFlash's further rows, which only turn the caller's hidden states into keys and values
    const int32_t *scored;  // the rows that get logits, in rising order
    int64_t scored_count;
    const int32_t *indices;
    int64_t top_k;
    int64_t wants_probabilities;  // as the top scores, in place of logits
} Batch;

typedef struct {
    int64_t abi_version;
    int64_t tile;
    int64_t has_wide_inputs;
    int64_t pool_bytes;
} BuildInfo;

EXPORT void ovspec_describe(BuildInfo *info);
EXPORT int ovspec_cpu_features(void);

// A pool starts as zeroed memory. Its threads are the caller's: each but thread 0 stays in `work` until `close`.
EXPORT void ovspec_pool_open(Pool *pool, int threads);
EXPORT void ovspec_pool_work(Pool *pool, int thread);
EXPORT void ovspec_pool_close(Pool *pool);

EXPORT void ovspec_forward(const Model *model, const Workspace *space, const Batch *batch);
// Copies keys and values from each pair's first slot to its second, in order. Slots count through all the blocks.
EXPORT void ovspec_move_slots(const Model *model, const Workspace *space, const int32_t *pairs, int count);
// A head's `fc`, from rows of `features` to rows of `stream`. The norms, if any, cover those side by side.
EXPORT void ovspec_project(const Linear *fc, const Norm *norms, int norm_count, const Workspace *space, int rows);
