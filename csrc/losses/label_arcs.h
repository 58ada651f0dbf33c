// The two rules that reweigh a label's arc: the delay penalty and the constrained topology. Batches
// with lengths apply them from losses/rows.h, and regions from losses/placement.h.
#pragma once

#include "lattice/job.h"
#include "lattice/layout.h"

namespace wrnnt {

// What the delay penalty adds to the log-weight of a label at this frame.
WRNNT_INLINE double delay_bonus(const Plan& plan, int frames, int frame) {
  return plan.options.delay_penalty * (0.5 * (frames - 1) - frame);
}

template <typename Real>
WRNNT_INLINE void scale_label(Utterance& utterance, Weight<Real>& label, Weight<Real> factor) {
  label = normalized(times(label, factor));
  if (label.exponent == kRange) raise_flag(utterance.invalid);
}

// The constrained topology: the label's arc at (t, u) is multiplied by the blank's at (t, u + 1).
template <typename Real>
WRNNT_INLINE void constrain(Utterance& utterance, Arcs<Real>& arcs, Weight<Real> next_blank) {
  scale_label(utterance, arcs.label, next_blank);
}

// An item is a cell. Applies that rule in the lattice, once all tiles are done. With `undoes` it
// divides the blank out again, so that another round's tiles can replace some of the bounds.
template <typename Real>
struct ConstrainLabels {
  enum { kTeam = kOneThread };
  Batch<Real> batch;
  int undoes;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team) const {
    const Cell cell = locate(batch, int(item));
    Utterance& utterance = batch.utterances[cell.utterance];
    if (!cell.live || cell.position == utterance.labels || utterance.search.is_proven) return;
    Arcs<Real>* arcs = batch.arcs + slot_of(batch, cell);
    const Weight<Real> blank = arcs[1].blank;
    if (!undoes) return constrain(utterance, arcs[0], blank);
    // If the product of two bounds is 0, so is that of the true arcs.
    if (arcs[0].label.exponent == kAbsent) return;
    arcs[0].label = {arcs[0].label.mantissa / blank.mantissa,
                     arcs[0].label.exponent - blank.exponent};
  }
};

}  // namespace wrnnt
