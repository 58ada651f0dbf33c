// The KL divergence between two rows of logits at every cell. TDT adds that of the durations.
//
// The forward pass saves a RowSums for each softmax of each live cell.
#pragma once

#include "losses/row_job.h"

namespace wrnnt {

WRNNT_INLINE int softmax_count(const Plan& plan) { return plan.jump_count ? 2 : 1; }

template <typename Stored>
struct FindDivergence {
  using Real = RealOf<Stored>;
  Plan plan;
  wrnnt_objective objective;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset row, Team team) const {
    const RowCell cell = locate_row(plan, objective.logits.rows, row);
    const Real scale = Real(objective.inverse_temperature);
    const int parts = softmax_count(plan);
    RowSums<Real>* saved = static_cast<RowSums<Real>*>(objective.saved);
    Real total = cell.bad ? not_a_number<Real>() : 0;
    for (int part = 0; part < parts; ++part) {
      const auto p = row_part<Stored>(plan, objective.logits, cell.live ? row : 0, part);
      const auto q = row_part<Stored>(plan, objective.target, cell.live ? row : 0, part);
      const Comparison<Real> rows =
          team.compare(p.logits, q.logits, cell.live ? p.columns : 0, scale);
      if (!cell.live || team.lane != 0) continue;
      saved[Offset(cell.index) * parts + part] = rows.sums;
      total += divergence_of(rows, scale, objective.symmetric);
    }
    if (cell.exists && team.lane == 0) static_cast<Real*>(objective.values)[cell.index] = total;
  }
};

// Each direction holds its target constant, so the two gradients are p - q and q - p.
template <typename Stored>
struct DivergenceGradient {
  using Real = RealOf<Stored>;
  Plan plan;
  wrnnt_objective objective;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset row, Team team) const {
    if (row >= objective.logits.rows.count) return;
    const RowCell cell = locate_row(plan, objective.logits.rows, row);
    const Real scale = Real(objective.inverse_temperature);
    const Real incoming = cell.live ? static_cast<const Real*>(objective.values)[cell.index] : 0;
    const Real factor = incoming * (objective.symmetric ? scale / 2 : scale);
    const int parts = softmax_count(plan);
    const RowSums<Real>* saved = static_cast<const RowSums<Real>*>(objective.saved);
    for (int part = 0; part < parts; ++part) {
      const auto p = row_part<Stored>(plan, objective.logits, row, part);
      const auto q = row_part<Stored>(plan, objective.target, row, part);
      if (incoming != 0) {
        const RowSums<Real> sums = saved[Offset(cell.index) * parts + part];
        team.write_difference(p.logits, q.logits, p.gradient, q.gradient, p.columns,
                              softmax_difference(sums, scale, factor));
        continue;
      }
      const Stored value = narrow<Stored>(cell.bad ? not_a_number<Real>() : 0);
      if (p.gradient) team.fill(p.gradient, p.columns, value);
      if (q.gradient) team.fill(q.gradient, q.columns, value);
    }
    clear_padding<Stored>(plan, objective.logits, row, team);
    clear_padding<Stored>(plan, objective.target, row, team);
  }
};

}  // namespace wrnnt
