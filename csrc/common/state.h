// What the stages keep in wrnnt_batch::state. warp_rnnt/_backends/batch.py sizes it, in Reals:
//
//   16 an utterance   Utterance
//    4 a slot         weights of the paths that go on by each arc   (only for a gradient)
//    2 a slot         weight of the paths that reach the slot
//    2 a cell         RowSum                                        (only for logits' gradient)
#pragma once

#include "common/lattice.h"
#include "warp_rnnt.h"

namespace wrnnt {

struct alignas(16) Utterance {
  int first_cell;
  int first_label;
  int frames;  // 0 if the lengths are bad
  int labels;
  Lattice lattice;
  // Where a cropped utterance begins in the padded grid. Its cells are counted from there.
  int begin_frame;
  int begin_position;
};

// A row's softmax is exp(x - maximum) / (1 + rest). Keeping the maximum's own term out of the sum
// preserves 1 - p for a probability p near 1.
template <typename Real>
struct alignas(2 * sizeof(Real)) RowSum {
  Real maximum;
  Real rest;
};

template <typename Real>
struct State {
  Utterance* utterances;
  Shares<Real>* onward;
  Weight<Real>* reaching;
  RowSum<Real>* sums;
  Arcs<Real>* arcs;
};

WRNNT_ALSO_HOST WRNNT_INLINE Utterance* utterances_of(const wrnnt_batch& batch) {
  return static_cast<Utterance*>(batch.state);
}

template <typename Real>
WRNNT_ALSO_HOST WRNNT_INLINE State<Real> state_of(const wrnnt_batch& batch) {
  static_assert(sizeof(Utterance) == 16 * sizeof(float), "see the table above");
  static_assert(sizeof(Shares<Real>) == 4 * sizeof(Real), "see the table above");
  static_assert(sizeof(Weight<Real>) == 2 * sizeof(Real), "see the table above");
  static_assert(sizeof(Arcs<Real>) == 4 * sizeof(Real), "see wrnnt_batch::arcs");
  State<Real> state;
  state.utterances = utterances_of(batch);
  state.onward = reinterpret_cast<Shares<Real>*>(state.utterances + batch.utterances);
  state.reaching =
      reinterpret_cast<Weight<Real>*>(state.onward + (batch.for_gradient ? batch.slots : 0));
  state.sums = reinterpret_cast<RowSum<Real>*>(state.reaching + batch.slots);
  state.arcs = static_cast<Arcs<Real>*>(batch.arcs);
  return state;
}

}  // namespace wrnnt
