// Builds a Batch from the caller's problem and memory. This is the one place that lays out the
// saved buffer and the workspace, so wrnnt_measure cannot disagree with the stages.
#pragma once

#include "lattice/regions.h"
#include "losses/simple.h"

namespace wrnnt {

// Doubles, so that counting a batch that is too large cannot overflow.
struct Counts {
  double cells;
  double slots;
  double sums;  // RowSums
};

inline bool has_jumps(const wrnnt_problem& problem) {
  return problem.topology.kind == WRNNT_TDT || problem.topology.kind == WRNNT_MULTIBLANK;
}

// A plan whose counts and arrays are not yet filled in.
inline Plan plan_outline(const wrnnt_problem& problem) {
  const wrnnt_layout& layout = problem.layout;
  Plan plan = {};
  plan.options = problem.options;
  plan.layout = layout;
  plan.scores = problem.scores;
  plan.topology = problem.topology.kind;
  plan.jump_count = problem.topology.jumps + (plan.topology == WRNNT_MULTIBLANK ? 2 : 0);
  plan.width = layout.band ? layout.band : layout.positions;
  plan.order = layout.band && layout.band <= kMaxRingWidth ? kRing
               : label_takes_frame(plan)                   ? kByStep
                                                           : kByDiagonal;
  return plan;
}

inline Counts count(const Plan& plan) {
  const double utterances = plan.layout.utterances, positions = plan.layout.positions;
  const double frames = plan.layout.frames;
  const double cells = is_compact(plan) ? plan.layout.cells : utterances * frames * plan.width;
  double slots = cells;
  if (plan.order == kRing) {
    slots = utterances * (frames + (label_takes_frame(plan) ? 0 : positions - 1)) * plan.width;
  } else if (has_regions(plan)) {
    slots = utterances * (frames + closing_frames(plan)) * positions;
  }
  if (plan.scores.source == WRNNT_SUMS) {
    return {cells, slots, utterances * (frames + 1) * (positions + 1)};
  }
  const bool kept = plan.scores.source == WRNNT_ROWS && from_logits(plan) &&
                    (sweep_directions(plan) == 2 || plan.topology == WRNNT_MULTIBLANK);
  return {cells, slots, kept ? cells : 0};
}

// Carves consecutive arrays out of one allocation. With null memory, it only counts the bytes.
class Arrays {
 public:
  explicit Arrays(void* memory) : memory_(static_cast<char*>(memory)) {}

  template <typename T>
  void take(T*& array, Offset count) {
    if (memory_) array = reinterpret_cast<T*>(memory_ + used_);
    used_ += count * Offset(sizeof(T));
    bytes_ += count * Offset(sizeof(T));
  }

  // Always counts the worst-case padding, so that sizes stay linear in the batch's dimensions.
  void align() {
    constexpr Offset kSector = 32;
    used_ = divide_up(used_, kSector) * kSector;
    bytes_ += kSector;
  }

  Offset bytes() const { return bytes_; }

 private:
  char* memory_;
  Offset used_ = 0;
  Offset bytes_ = 0;
};

inline Plan plan_in(const wrnnt_problem& problem, Arrays& buffer) {
  Plan plan = plan_outline(problem);
  const wrnnt_layout& layout = plan.layout;
  const Counts counts = count(plan);
  plan.cells = int(counts.cells);
  plan.slots = int(counts.slots);
  buffer.take(plan.utterances, layout.utterances);
  buffer.take(plan.jumps, plan.jump_count);
  buffer.take(plan.labels, layout.labels);
  if (plan.options.windows) buffer.take(plan.windows, layout.labels);
  if (layout.band) buffer.take(plan.band_starts, Offset(layout.utterances) * layout.frames);
  return plan;
}

inline Plan plan_of(const wrnnt_call& call) {
  Arrays buffer(call.buffer);
  return plan_in(call.problem, buffer);
}

// In each allocation, arrays with larger elements come first, so all stay aligned.
template <typename Real>
Batch<Real> batch_in(const Plan& plan, Arrays& buffer, Arrays& forward, Arrays& backward) {
  Batch<Real> batch = {};
  static_cast<Plan&>(batch) = plan;
  const int goal = plan.options.goal, source = plan.scores.source;
  const bool jumps = plan.jump_count > 0, both_ways = sweep_directions(plan) == 2;
  const Offset slots = plan.slots, sums = Offset(count(plan).sums);
  // With jumps, the backward pass needs the arcs' weights too, so they go in the saved buffer.
  Arrays& weights = jumps && goal == WRNNT_GRADIENT ? buffer : forward;

  buffer.align();
  if (goal == WRNNT_BEST_PATH ? !jumps : both_ways) buffer.take(batch.beta, slots);
  weights.take(batch.arcs, slots);
  if (has_regions(plan) && source == WRNNT_ROWS) forward.take(batch.region_arcs, plan.cells);
  weights.take(batch.jump_weights, plan.jump_count * slots);
  if (jumps && (goal == WRNNT_BEST_PATH || both_ways)) weights.take(batch.beta_totals, slots);
  if (goal != WRNNT_BEST_PATH || both_ways) buffer.take(batch.alpha, slots);
  if (sums) buffer.take(batch.sums, sums);
  if (source == WRNNT_SUMS) {
    const Offset rows = plan.layout.utterances * input_rows(plan);
    buffer.align();
    buffer.take(batch.centred, rows * plan.scores.vocabulary);
    backward.take(batch.sum_gradients, sums);
    backward.take(batch.arc_gradients, rows);
  }
  return batch;
}

enum class Pass { kForward, kBackward };

// The pass in which cells are selected by this rule.
inline Pass pass_of(int rule) {
  return rule == WRNNT_REACHABLE || rule == WRNNT_UNPROVEN ? Pass::kForward : Pass::kBackward;
}

template <typename Real>
Batch<Real> batch_of(const wrnnt_call& call, Pass pass) {
  Arrays buffer(call.buffer);
  Arrays forward(pass == Pass::kForward ? call.workspace : nullptr);
  Arrays backward(pass == Pass::kBackward ? call.workspace : nullptr);
  const Plan plan = plan_in(call.problem, buffer);
  Batch<Real> batch = batch_in<Real>(plan, buffer, forward, backward);
  batch.saw_logits = call.saw_logits;
  return batch;
}

}  // namespace wrnnt
