// The C ABI of the losses. It is private to the package: warp_rnnt/_abi.py mirrors its structs, and
// both sides check WRNNT_ABI_VERSION.
//
// The library never allocates, synchronises, prints or exits. Calls return 0, or a status for
// wrnnt_status_text. Arrays are contiguous. A "Real" is a double for float64 scores, else a float.
//
// Every loss is wrnnt_measure, wrnnt_forward and wrnnt_backward. The forward pass checks the
// indices, turns scores into arcs (stage 1) and sums the paths (stage 2). The backward pass is
// stage 3.
#ifndef WARP_RNNT_H_
#define WARP_RNNT_H_

#define WRNNT_ABI_VERSION 5
#define WRNNT_MAX_JUMPS 64

// Other statuses are the launcher's and the GPU driver's.
enum {
  WRNNT_OK = 0,
  WRNNT_BAD_PROBLEM = -1,
  WRNNT_TOO_LARGE = -2,
  WRNNT_CANCELLED = -3,
  WRNNT_BAD_INDICES = -4
};

// ---- What is to be computed. These structs hold no address, so a caller may keep them. ----

// A cell is a frame t and a label position u of one utterance. The "indices" are a batch's integer
// inputs: labels, lengths, windows, boundaries and ranges. A region is k2's `boundary`, the
// rectangle of a padded grid that an utterance uses, and a band is k2's pruned `ranges`.
enum {
  WRNNT_PADDED,   // (utterances, frames, positions) cells, and two lengths for each utterance
  WRNNT_COMPACT,  // the same without padding
  WRNNT_REGIONS,  // padded, with a boundary for each utterance, and perhaps a band for each frame
};

enum { WRNNT_FLAT_LABELS = -1 };

typedef struct wrnnt_layout {
  int kind;
  int utterances;
  int frames;       // the most that an utterance may have: the T axis, or INT_MAX without one
  int positions;    // likewise, the U+1 axis
  int band;         // REGIONS: the positions that ranges keep in each frame; 0 without ranges
  int cells;        // COMPACT: how many there are
  int labels;       // elements in the array of labels, padding included
  int label_pitch;  // elements in a row of that array, or WRNNT_FLAT_LABELS if it has no rows
} wrnnt_layout;

enum {
  WRNNT_ROWS,  // each cell has a row of scores
  WRNNT_SUMS,  // the row of (t, u) is am[t] + lm[u]; needs REGIONS without a band, and LOG_SOFTMAX
  WRNNT_ARCS,  // the caller gives each arc's log-weight; needs REGIONS without a band
};

enum { WRNNT_FLOAT16, WRNNT_BFLOAT16, WRNNT_FLOAT32, WRNNT_FLOAT64 };

enum {
  WRNNT_LOG_WEIGHTS,  // the scores are used as they are
  WRNNT_LOG_PROBS,    // likewise, but a cell whose two arcs clearly add up to over 1 is an error
  WRNNT_LOG_SOFTMAX,  // the scores are logits
  WRNNT_HAT,          // the blank has a sigmoid, and the labels share the rest by a softmax
};

typedef struct wrnnt_scores {
  int source;
  int dtype;  // of the rows, of am, or of px and py
  int normalization;
  int vocabulary;  // the blank included, and TDT's durations not
  int blank;
} wrnnt_scores;

// Where the arcs from cell (t, u) lead. In the first three, the blank's leads to (t + 1, u).
enum {
  WRNNT_REGULAR,      // the label's leads to (t, u + 1)
  WRNNT_MODIFIED,     // the label's leads to (t + 1, u + 1)
  WRNNT_CONSTRAINED,  // as MODIFIED, times the blank's probability at (t, u + 1)
  WRNNT_TDT,          // both advance by one of the durations, which have a softmax of their own
  WRNNT_MULTIBLANK,   // as REGULAR, with more blanks that each advance by their duration
};

// TDT and MULTIBLANK need ROWS and no REGIONS. MULTIBLANK needs LOG_SOFTMAX. TDT's durations are
// logits if the tokens are.
typedef struct wrnnt_topology {
  int kind;
  int jumps;                       // TDT's durations, or the big blanks; else 0
  int durations[WRNNT_MAX_JUMPS];  // ascending, which is also the order of an alignment's ties
  int columns[WRNNT_MAX_JUMPS];    // of each: among TDT's duration scores, or in the vocabulary
} wrnnt_topology;

enum { WRNNT_COSTS, WRNNT_GRADIENT, WRNNT_BEST_PATH };

// Up to `goal`, these are the options that warp_rnnt/_options.py marks as native, in its order.
typedef struct wrnnt_options {
  double fastemit_lambda;
  double delay_penalty;
  double sigma;  // TDT and MULTIBLANK: subtracted from every arc's log-weight
  double clamp;  // limit on each token's gradient, before grad_output scales it; 0 for none
  int average_frames;
  int zero_infinity;
  int check;              // bad indices on the host end the call with WRNNT_BAD_INDICES
  int allow_blank_label;  // a label may equal a blank; their gradients then add

  int goal;           // GRADIENT gives costs and occupancies too
  int windows;        // wrnnt_indices has windows; not with REGIONS
  int bounds;         // cells start with wrnnt_joint_bounds; needs COMPACT and logits
  double negligible;  // share of a step's occupancy that the gradient, or bounds, may leave out
} wrnnt_options;

typedef struct wrnnt_problem {
  wrnnt_options options;
  wrnnt_layout layout;
  wrnnt_scores scores;
  wrnnt_topology topology;
} wrnnt_problem;

// In bytes, and each a multiple of 4. With all else fixed, each is linear in any one of the
// layout's utterances, frames, positions, cells and labels, and in the vocabulary. So
// torch.compile's symbolic sizes can be derived from a few small problems.
typedef struct wrnnt_sizes {
  long long buffer;              // saved for the backward pass; it may be moved
  long long plan;                // the start of the buffer: checked copies of the indices
  long long forward_workspace;   // lasts through the forward pass
  long long backward_workspace;  // often 0
} wrnnt_sizes;

// ---- Where it is computed, and on what. ----

typedef struct wrnnt_device {
  void* stream;
  const int* cancel;  // CPU: if not null, another thread may set it to end a call early
  int gpu;            // its index, or -1 for the CPU
  int threads;        // CPU
} wrnnt_device;

typedef struct wrnnt_call {
  wrnnt_problem problem;
  wrnnt_device device;
  void* buffer;     // 16-byte aligned
  void* workspace;  // likewise: the forward or the backward one
  // The other fields are for the forward pass, and each may be null. On a GPU they are in pinned
  // memory.
  int* saw_logits;  // set to 1 if LOG_PROBS scores look like logits; that utterance's cost is NaN
  // GPU: whether each utterance's indices are bad. Each is written once, so the host may poll them.
  int* faults;
  // GPU: room for the plan, if the indices are on the host. It is in use until `faults` are
  // written. This is a host address, and the other three are device addresses.
  void* host_plan;
  const void* device_plan;  // host_plan's memory
} wrnnt_call;

typedef struct wrnnt_integers {
  const void* data;
  int bytes;  // in an element: 4 or 8
} wrnnt_integers;

typedef struct wrnnt_indices {
  wrnnt_integers labels;          // with null data, every label is 1, as rows are [blank, label]
  wrnnt_integers frames_lengths;  // not REGIONS
  wrnnt_integers labels_lengths;  // not REGIONS
  wrnnt_integers windows;         // (labels, 2): the first and last frame that may emit each
  wrnnt_integers boundary;        // REGIONS: (utterances, 4) rows of begin position, begin frame,
                                  // end position and end frame; null data for the whole grid
  wrnnt_integers ranges;          // with a band: (utterances, frames, band) positions
} wrnnt_indices;

// A tile of rows: those of the listed cells, or else of the cells from `first` on.
typedef struct wrnnt_rows {
  const void* scores;  // (count, columns). Log-probabilities are not read for the gradient.
  const int* cells;
  // TDT: (count, jumps) in the scores' dtype, or null if they follow the vocabulary in each row.
  const void* durations;
  int first;
  int count;
  int columns;  // any past the vocabulary and the durations must be -inf
  int spare;    // padding rows at the end, counted in `count`. Their gradient is 0.
} wrnnt_rows;

// The gradient of each utterance's cost (autograd's grad_output): a Real every `stride` elements.
typedef struct wrnnt_incoming {
  const void* data;
  long long stride;
} wrnnt_incoming;

// An arc's log-weight mixes three log-softmaxes. One whose scale is exactly 0 is left out.
typedef struct wrnnt_sums {
  const void* am;       // (utterances, frames, vocabulary)
  const void* lm;       // (utterances, positions, vocabulary)
  const void* unigram;  // `vocabulary` Reals, as logarithms; null if am_only_scale is 0
  double sum_scale;     // of am + lm
  double lm_only_scale;
  double am_only_scale;  // of am + unigram
  int lm_dtype;          // has the same Real as am's
} wrnnt_sums;

// Log-weights of the label arcs, (utterances, positions - 1, frames + 1 if REGULAR or else frames),
// and of the blank arcs, (utterances, positions, frames).
typedef struct wrnnt_arcs {
  const void* px;
  const void* py;
} wrnnt_arcs;

// The best path. The first three arrays are shaped like the labels, which must be padded, not flat.
typedef struct wrnnt_path {
  long long* frames;     // the frame that emits each label; -1 in padding and without a path
  long long* durations;  // the frames that each label advances; -1 likewise
  void* log_probs;       // Reals: each label's own; 0 in padding, -inf without a path
  void* scores;          // a Real for each utterance. If it is NaN, so are its log_probs.
  // Paths whose weights differ by less than this share tie. Then, cell by cell from the start, a
  // label arc goes before a blank arc, and a shorter duration before a longer one.
  double tie;
} wrnnt_path;

typedef struct wrnnt_results {
  void* costs;  // a Real for each utterance: minus the log of its paths' total weight
  void* px;     // REGIONS: if not null, these two take each arc's occupancy as Reals
  void* py;
  wrnnt_path path;  // BEST_PATH fills this instead
} wrnnt_results;

// Every element of a gradient is written. Each is shaped like its input, in the same dtype.
typedef struct wrnnt_gradients {
  wrnnt_incoming incoming;
  void* first;    // of the rows, which it may overwrite; of am; or of px. 16-byte aligned.
  void* second;   // of the durations, if they are a separate array; of lm; or of py
  void* unigram;  // each utterance's part, as (utterances, vocabulary) Reals; or null
} wrnnt_gradients;

enum {
  WRNNT_TANH,
  WRNNT_RELU,
  WRNNT_SIGMOID,
  WRNNT_IDENTITY,
  WRNNT_GELU,
  WRNNT_SILU,
  WRNNT_LEAKY_RELU,
};

// A joint network. The matrix products of its output layer are torch's. The layout is PADDED,
// or COMPACT with lengths that are known to be good. Arrays are 16-byte aligned.
typedef struct wrnnt_joint {
  const void* encoder;    // (utterances, frames, width)
  const void* predictor;  // (utterances, positions, width)
  const void* weight;     // (outputs, width), in the scores' dtype
  const void* bias;       // (outputs), likewise
  const long long* seed;  // null without dropout
  double keep_scale;
  int drop_below;  // from 1 to 65,536: a unit is dropped if its 16 random bits are below this
  int activation;
  int tanh_from;     // columns from this one on use tanh instead; a multiple of 8
  int width;         // a multiple of 8
  int states_dtype;  // of encoder and predictor: that of the scores, or of a Real
} wrnnt_joint;

enum {
  WRNNT_REACHABLE,  // before any tile: the live cells that a path can reach within the windows
  WRNNT_UNPROVEN,   // after a sweep with bounds: the cells that need rows next; none at the end
  WRNNT_OCCUPIED,   // after the forward pass: the cells whose gradient is not negligible
  WRNNT_MARKED,     // the live cells that the caller has marked
};

// The cells of a fused joint that get rows of logits. See losses/selection.h.
typedef struct wrnnt_selection {
  void* words;    // 8 bytes for each 32 positions, or fewer, of each frame of the padded batch
  void* tallies;  // 32 bytes for each of those frames, each utterance, and one more
  int* cells;     // room for the list
  const unsigned char* marks;  // MARKED: one for each cell of the layout
  // UNPROVEN: one more round takes as long as computing round_cost + cell_cost * (an utterance's
  // cells) rows of logits.
  double round_cost;
  double cell_cost;
  int rule;
  // For wrnnt_list_selected: this is the forward pass's only tile, so OCCUPIED must repeat it.
  int is_kept;
} wrnnt_selection;

// A tile of the hidden layer: `count` of the selected cells, from the `first` of them on.
typedef struct wrnnt_hidden {
  void* units;        // (count, columns), in the scores' dtype
  const int* cells;   // all selected cells, ascending; null if every cell is selected
  const void* words;  // those of their wrnnt_selection
  int first;
  int count;
  int columns;  // a multiple of 8. Any past the width hold ones, for the bias's gradient.
  int is_only;  // whether it is the only tile of this forward or backward pass
  int spare;    // padding rows after `count`, which get units of 0
} wrnnt_hidden;

// Fills a (rows, columns) target from a source's first rows, from `first_column` on.
typedef struct wrnnt_copy {
  const void* source;
  void* target;
  double fill;       // for elements that the source lacks
  int source_dtype;  // has the same Real as the scores', and so has `dtype`
  int source_rows;
  int source_columns;
  int first_column;
  int dtype;
  int rows;
  int columns;
  int adds;  // whether to add to the target, not overwrite it
} wrnnt_copy;

// A tile of logits, and for a backward pass the room for their gradient, which may be the tile's.
typedef struct wrnnt_logits {
  wrnnt_rows rows;
  void* gradient;            // null if it is not wanted
  void* durations_gradient;  // if the durations are a separate array
} wrnnt_logits;

// One tile's share of an objective that has results for each cell. Both arrays are Reals, with a
// row for every cell of the layout, and are 16-byte aligned.
typedef struct wrnnt_objective {
  wrnnt_logits logits;
  wrnnt_logits target;  // the KL divergence's other side, for the same cells
  void* values;         // the results; in a backward pass, their gradient
  void* saved;          // what the forward pass leaves for the backward one
  double inverse_temperature;
  int symmetric;
} wrnnt_objective;

#if defined(_WIN32)
#define WRNNT_API extern "C" __declspec(dllexport)
#else
#define WRNNT_API extern "C" __attribute__((visibility("default")))
#endif

#if !defined(__CUDACC__) && !defined(__HIP__)
WRNNT_API int wrnnt_abi_version(void);
WRNNT_API const char* wrnnt_status_text(int status);

// Refuses a problem whose fields do not fit together, or that has more cells than an int can count.
// The other calls take only problems that it accepted.
WRNNT_API int wrnnt_measure(const wrnnt_problem* problem, wrnnt_sizes* sizes);

// `scores` is a wrnnt_rows, wrnnt_sums or wrnnt_arcs, by the problem's source. Bad indices make an
// utterance's cost NaN. Rows may come a tile at a time, since each part runs only if it is not
// null: `indices` go with the first call, and `results` with the last. A cell that is in no tile
// must be padding, or unreachable, or have bounds. With bounds, each round's sweep is a call whose
// results are all null.
WRNNT_API int wrnnt_forward(const wrnnt_call* call, const wrnnt_indices* indices,
                            const void* scores, const wrnnt_results* results);

// Of the scores' arrays, only rows of logits are read again. They too may come a tile at a time.
// Given arcs get the gradient of the paths' log-weight, which is minus that of the cost.
WRNNT_API int wrnnt_backward(const wrnnt_call* call, const void* scores,
                             const wrnnt_gradients* gradients);

// The address at which a GPU reaches pinned host memory, which may not be the host's.
WRNNT_API int wrnnt_device_address(const int* gpu, void* pinned, void** address);

// For the slow path, on the CPU only. Selects cells of any layout as REACHABLE or OCCUPIED, lists
// them in `selected`, which has room for all, and counts them. Each gets a row of 5 `places`: its
// index; its utterance; its frame and its position, counted through the padded batch; and the index
// of its label, or -1.
WRNNT_API int wrnnt_locate(const wrnnt_call* call, const int* rule, int* selected, int* places,
                           int* count);

// ---- The fused joint. ----

// After the plan is made: gives every live cell upper bounds in place of arcs.
WRNNT_API int wrnnt_joint_bounds(const wrnnt_call* call, const wrnnt_joint* joint);
// Selects cells, and writes their number to the first int of the tallies.
WRNNT_API int wrnnt_select(const wrnnt_call* call, const wrnnt_selection* selection);
// Then lists them, in ascending order.
WRNNT_API int wrnnt_list_selected(const wrnnt_call* call, const wrnnt_selection* selection);
// `second` may be null.
WRNNT_API int wrnnt_copy_matrices(const wrnnt_call* call, const wrnnt_copy* first,
                                  const wrnnt_copy* second);
// units = dropout(activation(encoder + predictor)), and 0 in padding. The mask depends on the seed,
// the column, and the cell's utterance, frame and position.
WRNNT_API int wrnnt_joint_hidden(const wrnnt_call* call, const wrnnt_joint* joint,
                                 const wrnnt_hidden* hidden);
// Writes that mask as (utterances, frames, positions, width) bools, for the columns from
// `first_column` on, a multiple of 8. It needs no buffer, and of the joint only dropout and width.
WRNNT_API int wrnnt_dropout_mask(const wrnnt_call* call, const wrnnt_joint* joint,
                                 const int* first_column, void* kept);
// Takes the units' gradient in `units`, which it overwrites. The first tile fills the two arrays,
// and later ones add to them. They are Reals, or in the states' dtype if the tile is the only one.
WRNNT_API int wrnnt_joint_scatter(const wrnnt_call* call, const wrnnt_joint* joint,
                                  const wrnnt_hidden* hidden, void* encoder_gradient,
                                  void* predictor_gradient);

// ---- Pruning. These need REGIONS with a band, and use no buffer or workspace. ----

// Fills (utterances, frames, band) `ranges` from occupancies that are Reals. It also writes the
// first position of each frame's band to (utterances, frames) `starts`.
WRNNT_API int wrnnt_choose_ranges(const wrnnt_call* call, const wrnnt_integers* boundary,
                                  const void* px, const void* py, int* starts, long long* ranges);
// Copies to each cell its position's row of `vocabulary` columns, and fills `starts` for the
// gradient. Bad ranges give rows of NaN, and set *fault, which the caller has cleared.
WRNNT_API int wrnnt_prune(const wrnnt_call* call, const wrnnt_integers* ranges, const void* lm,
                          void* pruned, int* starts, int* fault);
WRNNT_API int wrnnt_prune_gradient(const wrnnt_call* call, const int* starts, const void* incoming,
                                   void* gradient);

// ---- Results for each cell. They are 0 in padding, and NaN in an utterance with bad indices. ----

// After a forward pass for a GRADIENT, without REGIONS: the occupancies of each cell's blank and
// label, as (utterances, frames, positions, 2) Reals.
WRNNT_API int wrnnt_cell_occupancies(const wrnnt_call* call, void* occupancies);

// The others take logits a tile at a time, in a layout that is not COMPACT. They use no workspace,
// and of the buffer only the plan, which wrnnt_forward makes from the indices alone.

// A cell's values are the log-probabilities of the blank, its label, the other tokens together, and
// TDT's durations. `saved` has two more Reals a cell than `values`.
WRNNT_API int wrnnt_cell_arcs(const wrnnt_call* call, const wrnnt_objective* objective);
WRNNT_API int wrnnt_cell_arcs_gradient(const wrnnt_call* call, const wrnnt_objective* objective);
// The L1 norm of that gradient in each cell, as a Real. It needs no tile.
WRNNT_API int wrnnt_cell_arcs_norms(const wrnnt_call* call, const wrnnt_objective* objective,
                                    void* norms);
// A cell's value is KL(target || logits), or the mean of both directions. It saves four Reals, or
// eight for TDT.
WRNNT_API int wrnnt_divergence(const wrnnt_call* call, const wrnnt_objective* objective);
WRNNT_API int wrnnt_divergence_gradient(const wrnnt_call* call, const wrnnt_objective* objective);
#endif

#endif  // WARP_RNNT_H_
