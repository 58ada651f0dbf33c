// Makes the plan of a batch that has lengths: checks them and the labels, and copies them.
#pragma once

#include "lattice/batch.h"
#include "lattice/job.h"
#include "numeric/storage.h"

namespace wrnnt {

// The cells and labels that some utterances take in the compact layout.
struct Extent {
  Offset cells;
  Offset labels;
};

WRNNT_INLINE Extent operator+(Extent a, Extent b) {
  return {a.cells + b.cells, a.labels + b.labels};
}

// Capped at 2^31, more than any batch holds, so that sums of invalid lengths cannot overflow.
WRNNT_INLINE Offset capped(Offset count) { return clamped(count, 0LL, 1LL << 31); }

WRNNT_INLINE Extent extent_of(const wrnnt_indices& indices, int n) {
  const Offset frames = capped(load_integer(indices.frames_lengths, n));
  const Offset labels = capped(load_integer(indices.labels_lengths, n));
  return {capped(frames * (labels + 1)), labels};
}

WRNNT_INLINE bool has_flat_labels(const Plan& plan) {
  return plan.layout.label_pitch == WRNNT_FLAT_LABELS;
}

// When compact lengths do not add up, no utterance's place is known and all count as bad.
WRNNT_INLINE bool adds_up(const Plan& plan, Extent all) {
  return !is_compact(plan) ||
         (all.cells == plan.cells && (!has_flat_labels(plan) || all.labels == plan.layout.labels));
}

// `before` is the extent of utterances 0 to n - 1.
WRNNT_INLINE Utterance lay_out(const Plan& plan, const wrnnt_indices& indices, int n, Extent before,
                               bool placed) {
  const wrnnt_layout& layout = plan.layout;
  Utterance utterance = {};
  if (!placed) return utterance;
  utterance.first_cell = is_compact(plan) ? int(lesser(before.cells, Offset(plan.cells)))
                                          : n * layout.frames * plan.width;
  utterance.first_label = has_flat_labels(plan) ? int(before.labels) : n * layout.label_pitch;
  const Offset frames = load_integer(indices.frames_lengths, n);
  const Offset labels = load_integer(indices.labels_lengths, n);
  const int room = has_flat_labels(plan) ? layout.labels : layout.label_pitch;
  if (frames < 1 || frames > layout.frames || labels < 0 || labels > room) return utterance;
  utterance.frames = int(frames);
  utterance.labels = int(labels);
  utterance.lattice = {utterance.first_cell, utterance.frames, utterance.labels + 1,
                       utterance.labels, plan.order};
  return utterance;
}

// Copies the label at `index` into the plan, and returns whether it is good.
WRNNT_INLINE bool copy_label(const Plan& plan, const wrnnt_integers& labels, int index) {
  const Offset label = labels.data ? load_integer(labels, index) : 1;
  bool is_blank = label == plan.scores.blank;
  if (plan.topology == WRNNT_MULTIBLANK) {
    for (int j = 0; j < plan.jump_count; ++j) is_blank |= label == plan.jumps[j].column;
  }
  const bool good =
      label >= 0 && label < plan.scores.vocabulary && (!is_blank || plan.options.allow_blank_label);
  plan.labels[index] = good ? int(label) : int(kNoLabel);
  return good;
}

WRNNT_INLINE void record(const Plan& plan, int n, Utterance utterance, bool bad_label,
                         int* faults) {
  utterance.invalid = bad_label || utterance.frames == 0;
  plan.utterances[n] = utterance;
  if (faults) faults[n] = utterance.invalid;
}

// An item is an utterance. Labels are emitted in order, so none can come before an earlier label's
// window opens, or after a later one's closes. Narrowed like this, the windows also limit the
// reachable cells.
struct CopyWindows {
  enum { kTeam = kOneThread };
  Plan plan;
  wrnnt_integers windows;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team) const {
    const Utterance utterance = plan.utterances[item];
    Offset opens = 0, closes = utterance.frames - 1;
    for (int i = 0; i < utterance.labels; ++i) {
      const Offset early = utterance.first_label + i;
      const Offset late = utterance.first_label + utterance.labels - 1 - i;
      opens = clamped(load_integer(windows, 2 * early), opens, Offset(utterance.frames));
      closes = clamped(load_integer(windows, 2 * late + 1), -1LL, closes);
      plan.windows[early].first = int(opens);
      plan.windows[late].last = int(closes);
    }
  }
};

// An item is 16 bytes of a plan that the host has made in pinned memory.
struct CopyPlan {
  enum { kTeam = kOneThread };
  const Packet<int>* source;
  Packet<int>* target;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team) const {
    target[item] = source[item];
  }
};

// An item is an utterance of a finished plan.
struct ReportFaults {
  enum { kTeam = kOneThread };
  const Utterance* utterances;
  int* faults;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team) const {
    faults[item] = utterances[item].invalid;
  }
};

// An item is a jump. Multi-blank's first two are its label and its ordinary blank.
struct CopyJumps {
  enum { kTeam = kOneThread };
  Plan plan;
  wrnnt_topology topology;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team) const {
    const int given = int(item) - (plan.jump_count - topology.jumps);
    plan.jumps[item] = given >= 0  ? Jump{topology.durations[given], topology.columns[given]}
                       : item == 0 ? Jump{0, kNoLabel}
                                   : Jump{1, plan.scores.blank};
  }
};

}  // namespace wrnnt
