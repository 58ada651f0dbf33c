// The entry points that every loss shares: sizes, the plan and stage 2.
#include "abi/dispatch.h"
#include "cpu/prepare.h"
#include "cpu/sweep.h"

using namespace wrnnt;

namespace {

// The most that 32-bit indices take, with room to overshoot.
constexpr double kMaxCount = (1LL << 31) - (1 << 20);

bool jumps_have_meaning(const wrnnt_problem& problem) {
  const wrnnt_topology& topology = problem.topology;
  if (!has_jumps(problem)) return topology.jumps == 0;
  const bool tdt = topology.kind == WRNNT_TDT;
  if (problem.layout.kind == WRNNT_REGIONS || topology.jumps < tdt ||
      topology.jumps > WRNNT_MAX_JUMPS ||
      (!tdt && problem.scores.normalization != WRNNT_LOG_SOFTMAX)) {
    return false;
  }
  for (int j = 0; j < topology.jumps; ++j) {
    const int least = j > 0 ? greater(topology.durations[j - 1], 1) : !tdt;
    if (topology.durations[j] < least) return false;
    if (!within(topology.columns[j], tdt ? topology.jumps : problem.scores.vocabulary))
      return false;
  }
  return true;
}

bool has_meaning(const wrnnt_problem& problem) {
  const wrnnt_layout& layout = problem.layout;
  const wrnnt_scores& scores = problem.scores;
  const bool regions = layout.kind == WRNNT_REGIONS;
  const bool known =
      within(layout.kind, WRNNT_REGIONS + 1) && within(scores.source, WRNNT_ARCS + 1) &&
      within(scores.dtype, WRNNT_FLOAT64 + 1) && within(scores.normalization, WRNNT_HAT + 1) &&
      within(problem.topology.kind, WRNNT_MULTIBLANK + 1) &&
      within(problem.options.goal, WRNNT_BEST_PATH + 1);
  const bool sized = (layout.utterances | layout.frames | layout.positions | layout.band |
                      layout.cells | layout.labels | scores.vocabulary) >= 0;
  const bool fitting = regions
                           ? !problem.options.windows && problem.options.goal != WRNNT_BEST_PATH &&
                                 (scores.source == WRNNT_ROWS || layout.band == 0)
                           : scores.source == WRNNT_ROWS && layout.band == 0;
  return known && sized && fitting && jumps_have_meaning(problem);
}

template <typename Device>
int prepare_regions(Device device, const Plan& plan, const wrnnt_indices& indices, int* faults) {
  const wrnnt_layout& layout = plan.layout;
  WRNNT_TRY(run(device, layout.utterances, 20, LayOutRegions{plan, indices.boundary, faults}));
  if (plan.scores.source == WRNNT_ARCS) return WRNNT_OK;
  const Offset span = greater(layout.frames * layout.band, layout.positions - 1);
  return run(device, layout.utterances * span, 10,
             CopyLabelsAndBands{plan, indices.labels, indices.ranges, faults, span});
}

template <bool kBest, typename Device, typename Real>
int sweep_any(Device device, const Batch<Real>& batch, Real* costs) {
  if (batch.jump_count) return sweep_jumps<kBest>(device, batch, costs);
  if (batch.topology == WRNNT_CONSTRAINED && !has_regions(batch)) {
    WRNNT_TRY(run(device, batch.cells, 10, ConstrainLabels<Real>{batch}));
  }
  return sweep<kBest>(device, batch, costs);
}

}  // namespace

int wrnnt_abi_version(void) { return WRNNT_ABI_VERSION; }

const char* wrnnt_status_text(int status) {
  switch (status) {
    case WRNNT_OK:
      return "no error";
    case WRNNT_BAD_PROBLEM:
      return "the layout, scores, topology and options do not fit together";
    case WRNNT_TOO_LARGE:
      return "the batch has too many cells";
    case WRNNT_CANCELLED:
      return "the call was cancelled";
  }
  return launch_status_text(status);
}

int wrnnt_measure(const wrnnt_problem* problem, wrnnt_sizes* sizes) {
  if (!has_meaning(*problem)) return WRNNT_BAD_PROBLEM;
  const Counts counts = count(outline(*problem));
  if (greater(counts.cells, greater(counts.slots, counts.sums)) > kMaxCount) return WRNNT_TOO_LARGE;
  Arrays state(nullptr), forward(nullptr), backward(nullptr);
  const Plan plan = plan_in(*problem, state);
  const Offset plan_bytes = state.bytes();
  if (problem->scores.dtype == WRNNT_FLOAT64) {
    batch_in<double>(plan, state, forward, backward);
  } else {
    batch_in<float>(plan, state, forward, backward);
  }
  *sizes = {state.bytes(), plan_bytes, forward.bytes(), backward.bytes()};
  return WRNNT_OK;
}

int wrnnt_prepare(const wrnnt_call* call, const wrnnt_indices* indices, int* faults) {
  return on_device(call, [&](auto device) -> int {
    const Plan plan = plan_of(*call);
    if (has_regions(plan)) return prepare_regions(device, plan, *indices, faults);
    if (plan.jump_count) {
      WRNNT_TRY(run(device, plan.jump_count, 1, CopyJumps{plan, call->problem->topology}));
    }
    WRNNT_TRY(prepare(device, plan, *indices, faults));
    if (!plan.options.windows) return WRNNT_OK;
    return run(device, plan.layout.utterances, 500, CopyWindows{plan, indices->windows});
  });
}

int wrnnt_sweep(const wrnnt_call* call, void* costs) {
  return with_batch(call, Pass::kForward, [&](auto device, auto real, const auto& batch) {
    return sweep_any<false>(device, batch, static_cast<decltype(real)*>(costs));
  });
}

int wrnnt_best_path(const wrnnt_call* call, const wrnnt_path* path) {
  return with_batch(call, Pass::kForward, [&](auto device, auto real, const auto& batch) -> int {
    using Real = decltype(real);
    WRNNT_TRY(sweep_any<true>(device, batch, static_cast<Real*>(nullptr)));
    return run(device, batch.layout.utterances, 5000, TraceBestPath<Real>{batch, *path});
  });
}
