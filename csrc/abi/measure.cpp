// The entry points that compute nothing: the version, the statuses and the sizes.
#include "abi/dispatch.h"

using namespace wrnnt;

namespace {

// The limit for 32-bit indices, with a margin for loops that step past the end.
constexpr double kMaxCount = (1LL << 31) - (1 << 20);

bool jumps_are_valid(const wrnnt_problem& problem) {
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

bool is_valid(const wrnnt_problem& problem) {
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
  const bool boundable = !problem.options.bounds || (layout.kind == WRNNT_COMPACT &&
                                                     scores.normalization >= WRNNT_LOG_SOFTMAX);
  return known && sized && fitting && boundable && jumps_are_valid(problem);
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
      return "the batch has more cells than a 32-bit index can count; split it";
    case WRNNT_CANCELLED:
      return "the call was cancelled";
    case WRNNT_BAD_INDICES:
      return "a length or a label is out of range";
  }
  return launch_status_text(status);
}

int wrnnt_measure(const wrnnt_problem* problem, wrnnt_sizes* sizes) {
  if (!is_valid(*problem)) return WRNNT_BAD_PROBLEM;
  const Counts counts = count(plan_outline(*problem));
  if (greater(counts.cells, greater(counts.slots, counts.sums)) > kMaxCount) return WRNNT_TOO_LARGE;
  Arrays buffer(nullptr), forward(nullptr), backward(nullptr);
  const Plan plan = plan_in(*problem, buffer);
  const Offset plan_bytes = buffer.bytes();
  if (problem->scores.dtype == WRNNT_FLOAT64) {
    batch_in<double>(plan, buffer, forward, backward);
  } else {
    batch_in<float>(plan, buffer, forward, backward);
  }
  *sizes = {buffer.bytes(), plan_bytes, forward.bytes(), backward.bytes()};
  return WRNNT_OK;
}
