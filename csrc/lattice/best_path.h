// Follows the best path from the start, once a sweep with max in place of + has found each beta.
#pragma once

#include "lattice/job.h"
#include "lattice/jumps.h"

namespace wrnnt {

// An item is an utterance. Lane u % kSize writes all that concerns label u.
template <typename Real>
struct TraceBestPath {
  enum { kTeam = kWarp };
  Batch<Real> batch;
  wrnnt_path path;

  // Whether `weight` is as good as `best`. Equal paths can round differently on each device.
  WRNNT_INLINE bool ties(Real weight, Real best) const {
    return weight >= best - best * Real(path.tie);
  }

  // The lanes check the next frames in parallel, so a run of blanks costs the latency of one load.
  template <typename Team>
  WRNNT_INLINE void trace(int n, const Utterance& utterance, Team team) const {
    const int frames = utterance.frames, duration = label_takes_frame(batch);
    for (int t = 0, u = 0; u < utterance.labels && t < frames;) {
      int emits = frames;
      if (t + team.lane < frames) {
        const WeightPair<Real> beta = batch.beta[slot_of(batch, n, t + team.lane, u)];
        if (ties(beta.label, beta.blank)) emits = t + team.lane;
      }
      emits = -team.maximum(-emits);
      if (emits == frames) {
        t += Team::kSize;
        continue;
      }
      if (u % Team::kSize == team.lane) emit(utterance, u, emits, duration);
      t = emits + duration;
      ++u;
    }
  }

  // The lanes share the jumps. Arcs are ranked for ties: first the labels, then the blanks.
  template <typename Team>
  WRNNT_INLINE void trace_jumps(const Utterance& utterance, Team team) const {
    const int count = batch.jump_count;
    for (int t = 0, u = 0; u < utterance.labels;) {
      const JumpCell cell = jump_cell(utterance.lattice, t, u);
      const Arcs<Real> arcs = batch.arcs[cell.own_slot()];
      const Weight<Real> beta = batch.beta_totals[cell.own_slot()];
      int rank = 2 * count;
      for (int jump = team.lane; jump < count; jump += Team::kSize) {
        const WeightPair<Real> terms = beta_terms(arcs, onward(batch, cell, jump));
        const Real scale = power_of_two<Real>(terms.exponent - beta.exponent);
        if (ties(terms.blank * scale, beta.mantissa)) rank = lesser(rank, count + jump);
        if (ties(terms.label * scale, beta.mantissa)) rank = lesser(rank, jump);
      }
      rank = -team.maximum(-rank);
      if (rank == 2 * count) break;  // the best arc ties with itself, but a GPU must never hang
      const int duration = batch.jumps[rank % count].duration;
      if (rank < count && u % Team::kSize == team.lane) emit(utterance, u, t, duration);
      u += rank < count;
      t += duration;
    }
  }

  WRNNT_INLINE void emit(const Utterance& utterance, int position, int frame, int duration) const {
    path.frames[utterance.first_label + position] = frame;
    path.durations[utterance.first_label + position] = duration;
  }

  WRNNT_INLINE Real log_prob(int n, int frame, int position) const {
    double own = to_log(batch.arcs[slot_of(batch, n, frame, position)].label);
    if (batch.topology == WRNNT_CONSTRAINED) {
      own -= to_log(batch.arcs[slot_of(batch, n, frame, position + 1)].blank);
    }
    return Real(own);
  }

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team team) const {
    const int n = int(item), pitch = batch.layout.label_pitch;
    const Utterance utterance = batch.utterances[n];
    Real score = not_a_number<Real>();
    if (!utterance.invalid && !utterance.beta_overflow) {
      const int start = utterance.lattice.first_slot;
      const Weight<Real> best =
          batch.jump_count ? batch.beta_totals[start] : total<true>(batch.beta[start]);
      if (best.exponent < kRange) score = Real(to_log(best));
      if (best.exponent == kAbsent) score = -infinity<Real>();
    }
    if (team.lane == 0) static_cast<Real*>(path.scores)[n] = score;

    const Offset first = Offset(n) * pitch;
    for (int u = team.lane; u < pitch; u += Team::kSize) {
      path.frames[first + u] = path.durations[first + u] = -1;
    }
    if (score > -infinity<Real>()) {
      batch.jump_count ? trace_jumps(utterance, team) : trace(n, utterance, team);
    }
    for (int u = team.lane; u < pitch; u += Team::kSize) {
      const int frame = int(path.frames[first + u]);
      const bool padding = u >= utterance.labels && utterance.frames > 0;
      static_cast<Real*>(path.log_probs)[first + u] = padding     ? 0
                                                      : frame < 0 ? score
                                                                  : log_prob(n, frame, u);
    }
  }
};

}  // namespace wrnnt
