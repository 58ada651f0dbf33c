// The C ABI behind fast_rnnt's functions. Batches are padded and cropped, and each utterance has an
// equal share of the slots. Every loss is wrnnt_crop, one of the three wrnnt_place_* and then
// wrnnt_sweep.
//
// A boundary is (utterances, 4): begin position, begin frame, end position, end frame. Null means
// the whole grid. The arrays px and py hold a number for each label arc and each blank arc, and are
// (utterances, max_labels, T + 1 if regular or else T) and (utterances, max_labels + 1, T).
#ifndef WARP_RNNT_PRUNED_H_
#define WARP_RNNT_PRUNED_H_

#include "warp_rnnt.h"

// The simple loss, whose logits at (t, u) are am[t] + lm[u]; see common/simple.h. The batch has
// (frames + 1) * (width + 1) cells an utterance, and always keeps their RowSums.
typedef struct wrnnt_simple {
  const void* am;       // (utterances, frames, vocabulary)
  const void* lm;       // (utterances, width, vocabulary)
  const void* unigram;  // `vocabulary` Reals, as logarithms; null if am_only_scale is 0
  void* rows;           // (utterances, frames + width + 2, vocabulary) Reals, kept for the gradient

  // For wrnnt_simple_gradient, which does not read the first three.
  void* pulls;  // 4 Reals a cell, as workspace
  void* am_gradient;
  void* lm_gradient;
  void* unigram_gradient;  // (utterances, vocabulary) Reals, or null
  const void* incoming;
  long long incoming_stride;

  double lm_only_scale;
  double am_only_scale;
  int am_dtype;
  int lm_dtype;
} wrnnt_simple;

#ifndef __CUDACC_RTC__
// As wrnnt_prepare. It checks the boundary, and the live labels and ranges.
WRNNT_API int wrnnt_crop(const wrnnt_batch* batch, const long long* boundary);

// Stage 1 for logits. `by_cell` is workspace: 4 Reals a cell. wrnnt_gradient is their stage 3.
WRNNT_API int wrnnt_place_logits(const wrnnt_batch* batch, const wrnnt_tile* tile, void* by_cell);
// Stage 1 for given log-weights, in the batch's dtype.
WRNNT_API int wrnnt_place_given(const wrnnt_batch* batch, const void* px, const void* py);
// Stages 1 and 3 for the simple loss.
WRNNT_API int wrnnt_place_simple(const wrnnt_batch* batch, const wrnnt_simple* simple);
WRNNT_API int wrnnt_simple_gradient(const wrnnt_batch* batch, const wrnnt_simple* simple);

// After the sweep: each arc's occupancy, as Reals. With `incoming`, a contiguous Real for each
// utterance, they are scaled by it and written in the batch's dtype.
WRNNT_API int wrnnt_occupancies(const wrnnt_batch* batch, void* px, void* py, const void* incoming);

// These three use only the batch's device, dtype, sizes, type and ranges.
// Fills `ranges` from Real occupancies. `starts` is workspace: an int a frame.
WRNNT_API int wrnnt_choose_ranges(const wrnnt_batch* batch, const long long* boundary,
                                  const void* px, const void* py, int* starts, long long* ranges);
// Copies to each cell its position's row of `vocabulary` columns. Bad ranges set *bad, and NaN.
WRNNT_API int wrnnt_prune(const wrnnt_batch* batch, const void* lm, void* pruned, int* bad);
WRNNT_API int wrnnt_prune_gradient(const wrnnt_batch* batch, const void* incoming, void* gradient);
#endif

#endif  // WARP_RNNT_PRUNED_H_
