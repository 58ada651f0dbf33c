// The C ABI of the fused joint network: all of it but the matrix products, which are torch's. The
// batch is packed, with padded labels, and has good lengths.
#ifndef WARP_RNNT_JOINT_H_
#define WARP_RNNT_JOINT_H_

#include "warp_rnnt.h"

enum { WRNNT_TANH, WRNNT_RELU, WRNNT_SIGMOID, WRNNT_IDENTITY };

// The network, and one tile of its hidden layer. Arrays of `width` columns are 16-byte aligned.
typedef struct wrnnt_joint {
  const void* encoder;    // (utterances, frames, width)
  const void* predictor;  // (utterances, positions, width)
  const long long* seed;  // null without dropout
  void* hidden;           // (rows, width), in the batch's dtype
  const int* cells;       // the rows' cells, ascending; if null, the cells from `first` on

  // For wrnnt_joint_scatter. The gradients are Reals, shaped like the states.
  const int* ranks;  // for each cell, and one past the last: how many cells before it are kept
  void* encoder_gradient;
  void* predictor_gradient;

  double keep_scale;
  int drop_below;  // an element is dropped if its 16 random bits are below this
  int activation;
  int frames;
  int positions;
  int width;  // a multiple of 8
  int first;  // the first row's cell or, with `cells`, its rank
  int rows;
  char real_states;  // the states are Reals, not in the batch's dtype
} wrnnt_joint;

#ifndef __CUDACC_RTC__
// After the sweep: keep[cell] is 0 if the cell's gradient is negligible, and else 1.
WRNNT_API int wrnnt_joint_select(const wrnnt_batch* batch, int* keep);
// hidden = dropout(activation(encoder + predictor))
WRNNT_API int wrnnt_joint_hidden(const wrnnt_batch* batch, const wrnnt_joint* joint);
// Takes the gradient of the hidden layer in `hidden`, which it overwrites, and adds to the states'.
WRNNT_API int wrnnt_joint_scatter(const wrnnt_batch* batch, const wrnnt_joint* joint);
#endif

#endif  // WARP_RNNT_JOINT_H_
