// The entry points of the objectives that have a result for each cell.
#include "abi/dispatch.h"
#include "cpu/row_jobs.h"

using namespace wrnnt;

namespace {

template <template <typename> class Job>
int run_on_tile(const wrnnt_call* call, const wrnnt_objective& objective) {
  return with_dtype(call, [&](auto device, auto stored) {
    using Stored = decltype(stored);
    const auto prepare_gradient = [&](const wrnnt_logits& tile) {
      if (!tile.gradient || tile.gradient == tile.rows.scores) return;
      prepare_output(device, static_cast<Stored*>(tile.gradient),
                     Offset(tile.rows.count) * tile.rows.columns);
    };
    prepare_gradient(objective.logits);
    prepare_gradient(objective.target);
    return run_rows(device, Job<Stored>{plan_of(*call), objective});
  });
}

}  // namespace

int wrnnt_cell_arcs(const wrnnt_call* call, const wrnnt_objective* objective) {
  return run_on_tile<FindCellArcs>(call, *objective);
}

int wrnnt_cell_arcs_gradient(const wrnnt_call* call, const wrnnt_objective* objective) {
  return run_on_tile<CellArcsGradient>(call, *objective);
}

int wrnnt_cell_arcs_norms(const wrnnt_call* call, const wrnnt_objective* objective, void* norms) {
  return with_dtype(call, [&](auto device, auto stored) {
    using Real = RealOf<decltype(stored)>;
    const Plan plan = plan_of(*call);
    return run(device, plan.cells, 30,
               CellArcsNorms<Real>{plan, *objective, static_cast<Real*>(norms)});
  });
}

int wrnnt_divergence(const wrnnt_call* call, const wrnnt_objective* objective) {
  return run_on_tile<FindDivergence>(call, *objective);
}

int wrnnt_divergence_gradient(const wrnnt_call* call, const wrnnt_objective* objective) {
  return run_on_tile<DivergenceGradient>(call, *objective);
}

int wrnnt_cell_occupancies(const wrnnt_call* call, void* occupancies) {
  return with_batch(call, Pass::kForward, [&](auto device, auto real, const auto& batch) {
    using Real = decltype(real);
    const wrnnt_layout& layout = batch.layout;
    return run(device, Offset(layout.utterances) * layout.frames * layout.positions, 15,
               WriteCellOccupancies<Real>{batch, static_cast<Occupancy<Real>*>(occupancies)});
  });
}
