// Chooses the cells that the fused joint and the slow path work on.
#pragma once

#include "lattice/jumps.h"
#include "losses/rows.h"

namespace wrnnt {

// An item is a cell. One that no path can reach gets no arcs, and needs no logits.
template <typename Real>
struct SelectReachable {
  enum { kTeam = kOneThread };
  Batch<Real> batch;
  int* selected;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team) const {
    const Cell cell = locate(batch, int(item));
    selected[item] = cell.live;
    if (!cell.live || !batch.windows) return;
    const Utterance& utterance = batch.utterances[cell.utterance];
    const Window* next = batch.windows + utterance.first_label + cell.position;
    const bool early = cell.position > 0 && cell.frame < next[-1].first;
    const bool late = cell.position < utterance.labels && cell.frame > next->last;
    if (!early && !late) return;
    selected[item] = 0;
    const int slot = slot_of(batch, cell);
    batch.arcs[slot] = no_arcs<Real>();
    for (int j = 0; j < batch.jump_count; ++j) jump_weight(batch, j, slot) = absent<Real>();
  }
};

// An item is a cell.
template <typename Real>
struct SelectOccupied {
  enum { kTeam = kOneThread };
  Batch<Real> batch;
  int* selected;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team) const {
    const Cell cell = locate(batch, int(item));
    const int n = cell.utterance;
    // Bad lengths leave no cell live, so all of that utterance's cells carry its NaN.
    selected[item] = gradient_is_nan(batch.utterances[n])
                         ? cell.live || batch.utterances[n].frames == 0
                         : cell.live && !is_negligible(batch, n, score_occupancy(batch, cell));
  }
};

// An item is a cell.
struct ListSelected {
  enum { kTeam = kOneThread };
  const int* ranks;
  int* cells;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team) const {
    if (ranks[item + 1] > ranks[item]) cells[ranks[item]] = int(item);
  }
};

}  // namespace wrnnt
