// The C ABI that the CPU library and every GPU library export. It is private to the package:
// warp_rnnt/_backends/abi.py mirrors it, and both sides check WRNNT_ABI_VERSION.
//
// A library never allocates, synchronises, prints or exits. Calls return 0, or a status for
// wrnnt_status_text. "Real" is double for float64 scores and float for the others.
#ifndef WARP_RNNT_H_
#define WARP_RNNT_H_

#define WRNNT_ABI_VERSION 1

enum { WRNNT_FLOAT16, WRNNT_BFLOAT16, WRNNT_FLOAT32, WRNNT_FLOAT64 };
// Where a label arc leads from (t, u): to (t, u + 1); to (t + 1, u + 1); or there by way of the
// blank of (t, u + 1).
enum { WRNNT_REGULAR, WRNNT_MODIFIED, WRNNT_CONSTRAINED };

// Positive statuses are the GPU runtime's own.
enum { WRNNT_OK = 0, WRNNT_BAD_DTYPE = -1 };

// One batch of utterances. A cell is a (frame, label position) pair, and has one row of scores.
typedef struct wrnnt_batch {
  void* stream;
  const void* labels;
  const void* frames_lengths;
  const void* labels_lengths;
  void* state;  // Reals that last until the backward pass; see common/state.h
  void* arcs;   // 4 Reals a slot, needed until wrnnt_sweep has run
  void* costs;  // a Real for each utterance

  double fastemit_lambda;
  double delay_penalty;
  double clamp;       // limit on each gradient element before scaling; 0 for none
  double negligible;  // share of a step's occupancy whose gradient may be left out

  int device;
  int threads;  // CPU only
  int dtype;
  int utterances;
  int cells;       // rows of scores, padding included
  int slots;       // places in the lattices of all utterances
  int frames;      // the frame axis; INT_MAX where there is none
  int max_labels;  // the label axis, or the count of all labels when they are flat
  int width;       // cells to a frame of padded scores, or a guess at the most when packed
  int vocabulary;
  int blank;

  char packed;       // no padding between cells
  char flat_labels;  // no padding between labels
  char gathered;     // a row is [blank, label], and label values are ignored
  char from_logits;
  char allow_blank_label;
  char zero_infinity;
  char for_gradient;
  char int64_labels;
  char int64_frames_lengths;
  char int64_labels_lengths;

  // Zero, but for the batches of warp_rnnt_pruned.h.
  char cropped;  // utterances are regions of the padded grid, and stage 1 writes arcs by cell
  char rnnt_type;
  char ring;                // lattices are kRing
  char no_final_blank;      // `frames` counts one more frame, which has no scores
  const long long* ranges;  // (utterances, frames, width): the label position of each cell
} wrnnt_batch;

// Contiguous rows of scores: those of the listed cells, or else of the cells from `first` on.
typedef struct wrnnt_tile {
  const void* scores;
  void* gradient;        // 16-byte aligned; may be `scores` itself
  const void* incoming;  // a Real for each utterance: the gradient of its cost
  const int* cells;
  long long incoming_stride;
  int first;
  int rows;
  int columns;  // at least the vocabulary; logits past it must be -inf
} wrnnt_tile;

#ifndef __CUDACC_RTC__
#ifdef __cplusplus
#define WRNNT_API extern "C" __attribute__((visibility("default")))
#else
#define WRNNT_API
#endif

WRNNT_API int wrnnt_abi_version(void);
WRNNT_API const char* wrnnt_status_text(int status);
// Whether this library's kernels load on the device.
WRNNT_API int wrnnt_probe(int device);

// Lays out the lattices. Until the sweep, a cost is 1 for bad lengths or labels, and else 0.
WRNNT_API int wrnnt_prepare(const wrnnt_batch* batch);
// Stage 1: turns rows of scores into arc weights. Every cell must be in some tile.
WRNNT_API int wrnnt_weigh(const wrnnt_batch* batch, const wrnnt_tile* tile);
// Stage 2: sums over the paths, and writes the costs.
WRNNT_API int wrnnt_sweep(const wrnnt_batch* batch);
// Stage 3: writes every element of the tile's gradient.
WRNNT_API int wrnnt_gradient(const wrnnt_batch* batch, const wrnnt_tile* tile);
#endif

#endif  // WARP_RNNT_H_
