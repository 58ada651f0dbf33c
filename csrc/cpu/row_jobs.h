// Runs the jobs of losses/row_job.h. Parallel over the rows.
#pragma once

#include "cpu/parallel.h"
#include "cpu/row_loops.h"
#include "losses/row_job.h"

namespace wrnnt {

template <typename Stored>
struct RowThread {
  using Real = RealOf<Stored>;
  static constexpr int size = 1, lane = 0;
  const RowLoops<Stored>& loops;

  RowSum<Real> sum_without(const Stored* row, int columns, const ArcColumns<Stored>& arcs) const {
    RowSum<Real> sum = {-infinity<Real>(), 0};
    if (columns == 0) return sum;
    const int ends[] = {lesser(arcs.blank, arcs.label), greater(arcs.blank, arcs.label), columns};
    int begin = 0;
    for (const int end : ends) {
      if (end > begin) sum = joined(sum, loops.sum(row + begin, end - begin));
      begin = end + 1;
    }
    return sum;
  }

  Comparison<Real> compare(const Stored* p, const Stored* q, int columns, Real scale) const {
    return columns ? loops.compare(p, q, columns, scale) : Comparison<Real>{};
  }

  void write_softmax(const Stored* row, Stored* out, int columns, Real maximum, Real factor,
                     const ArcColumns<Stored>& arcs) const {
    if (factor == 0) {
      fill(out, columns, Stored());
    } else {
      loops.gradient(row, out, columns, {maximum, 1, factor, largest<Real>()});
    }
    out[arcs.blank] = arcs.on_blank;
    if (arcs.label != kNoLabel) out[arcs.label] = arcs.on_label;
  }

  void write_difference(const Stored* p, const Stored* q, Stored* p_out, Stored* q_out, int columns,
                        const SoftmaxDifference<Real>& difference) const {
    loops.difference(p, q, p_out, q_out, columns, difference);
  }

  void fill(Stored* out, int columns, Stored value) const {
    for (int i = 0; i < columns; ++i) out[i] = value;
  }
};

template <template <typename> class Job, typename Stored>
int run_rows(Cpu cpu, const Job<Stored>& job) {
  const wrnnt_rows& rows = job.objective.logits.rows;
  const RowThread<Stored> team = {best_loops()};
  return parallel_for(cpu, rows.count, 100 + rows.columns / 2, [&](Offset begin, Offset end) {
    for (Offset row = begin; row < end; ++row) job(row, team);
  });
}

}  // namespace wrnnt
