// The forward pass, in its order: the plan, scores to arcs, and the sum over the paths.
#include "abi/dispatch.h"
#include "cpu/prepare.h"
#include "cpu/rows.h"
#include "cpu/simple.h"
#include "cpu/sweep.h"

using namespace wrnnt;

namespace {

template <typename Device>
int report_faults(Device device, const Plan& plan, int* faults) {
  if (!faults) return WRNNT_OK;
  return run(device, plan.layout.utterances, 1, ReportFaults{plan.utterances, faults});
}

template <typename Device>
int fill_plan(Device device, const wrnnt_call& call, const wrnnt_indices& indices) {
  const Plan plan = plan_of(call);
  const wrnnt_layout& layout = plan.layout;
  if (has_regions(plan)) {
    WRNNT_TRY(run(device, layout.utterances, 20, LayOutRegions{plan, indices.boundary}));
    if (plan.scores.source != WRNNT_ARCS) {
      const Offset span = greater(layout.frames * layout.band, layout.positions - 1);
      WRNNT_TRY(run(device, layout.utterances * span, 10,
                    CopyLabelsAndBands{plan, indices.labels, indices.ranges, span}));
    }
    return report_faults(device, plan, call.faults);
  }
  if (plan.jump_count) {
    WRNNT_TRY(run(device, plan.jump_count, 1, CopyJumps{plan, call.problem.topology}));
  }
  WRNNT_TRY(prepare(device, plan, indices, call.faults));
  if (!plan.options.windows) return WRNNT_OK;
  return run(device, layout.utterances, 500, CopyWindows{plan, indices.windows});
}

int make_plan(Cpu cpu, const wrnnt_call& call, const wrnnt_indices& indices) {
  WRNNT_TRY(fill_plan(cpu, call, indices));
  const Plan plan = plan_of(call);
  for (int n = 0; n < plan.layout.utterances && plan.options.check; ++n) {
    if (plan.utterances[n].invalid) return WRNNT_BAD_INDICES;
  }
  return WRNNT_OK;
}

// Indices on the host are checked there, so that the caller need not wait for the GPU.
int make_plan(Gpu gpu, const wrnnt_call& call, const wrnnt_indices& indices) {
  if (!call.host_plan) return fill_plan(gpu, call, indices);
  wrnnt_call on_host = {};
  on_host.problem = call.problem;
  on_host.device = {nullptr, nullptr, -1, 1};
  on_host.buffer = call.host_plan;
  WRNNT_TRY(make_plan(Cpu{on_host.device}, on_host, indices));
  Arrays buffer(call.buffer);
  const Plan plan = plan_in(call.problem, buffer);
  using Words = Packet<int>;
  WRNNT_TRY(
      run(gpu, divide_up(buffer.bytes(), sizeof(Words)), 1,
          CopyPlan{static_cast<const Words*>(call.device_plan), static_cast<Words*>(call.buffer)}));
  return report_faults(gpu, plan, call.faults);
}

template <typename Stored, typename Device, typename Real>
int weigh_rows(Device device, Batch<Real> batch, const wrnnt_rows& rows) {
  if (has_regions(batch)) batch.options.delay_penalty = 0;  // PlaceArcs adds it
  WRNNT_TRY(is_hat(batch) ? rows_to_arcs<Stored, true>(device, batch, rows)
                          : rows_to_arcs<Stored, false>(device, batch, rows));
  if (!batch.jump_count) return WRNNT_OK;
  return run(device, rows.count, 30LL * batch.jump_count, WeighJumps<Real>{batch, rows});
}

template <typename Device, typename Real>
int weigh_sums(Device device, const Batch<Real>& batch, const wrnnt_sums& sums) {
  const SimpleGrid<Real> grid = {batch, sums, {}, nullptr, nullptr, nullptr};
  const Offset rows = batch.layout.utterances * input_rows(batch);
  prepare_output(device, batch.centred, rows * batch.scores.vocabulary);
  WRNNT_TRY(run(device, rows, batch.scores.vocabulary, CentreRows<Real>{grid}));
  WRNNT_TRY(sum_cells(device, grid));
  return run(device, batch.slots, 40, PlaceArcs<Real, SimpleArcs>{batch, {sums}});
}

template <typename Stored, typename Device, typename Real>
int weigh_arcs(Device device, const Batch<Real>& batch, const void* scores) {
  switch (batch.scores.source) {
    case WRNNT_ROWS:
      return weigh_rows<Stored>(device, batch, *static_cast<const wrnnt_rows*>(scores));
    case WRNNT_SUMS:
      return weigh_sums(device, batch, *static_cast<const wrnnt_sums*>(scores));
    default:
      const wrnnt_arcs& arcs = *static_cast<const wrnnt_arcs*>(scores);
      return run(device, batch.slots, 40, PlaceArcs<Real, GivenArcs>{batch, {arcs.px, arcs.py}});
  }
}

template <bool kBest, typename Device, typename Real>
int sweep_any(Device device, const Batch<Real>& batch, Real* costs) {
  if (batch.jump_count) return sweep_jumps<kBest>(device, batch, costs);
  // Both jobs read a cell's neighbours, so they run here, after the last tile.
  if (has_regions(batch) && batch.scores.source == WRNNT_ROWS) {
    WRNNT_TRY(run(device, batch.slots, 40, PlaceArcs<Real, RowArcs>{batch, {}}));
  } else if (!has_regions(batch) && batch.topology == WRNNT_CONSTRAINED) {
    WRNNT_TRY(run(device, batch.cells, 10, ConstrainLabels<Real>{batch, false}));
  }
  return sweep<kBest>(device, batch, costs);
}

template <typename Device, typename Real>
int sum_paths(Device device, const Batch<Real>& batch, const wrnnt_results& results) {
  if (batch.options.goal == WRNNT_BEST_PATH) {
    WRNNT_TRY(sweep_any<true>(device, batch, static_cast<Real*>(nullptr)));
    if (!results.path.scores) return WRNNT_OK;
    return run(device, batch.layout.utterances, 5000, TraceBestPath<Real>{batch, results.path});
  }
  WRNNT_TRY(sweep_any<false>(device, batch, static_cast<Real*>(results.costs)));
  if (!results.px && !results.py) return WRNNT_OK;
  return write_occupancies(device, batch, {}, results.px, results.py);
}

}  // namespace

int wrnnt_forward(const wrnnt_call* call, const wrnnt_indices* indices, const void* scores,
                  const wrnnt_results* results) {
  return with_dtype(call, [&](auto device, auto stored) -> int {
    using Stored = decltype(stored);
    const auto batch = batch_of<RealOf<Stored>>(*call, Pass::kForward);
    if (indices) WRNNT_TRY(make_plan(device, *call, *indices));
    if (scores) WRNNT_TRY(weigh_arcs<Stored>(device, batch, scores));
    return results ? sum_paths(device, batch, *results) : WRNNT_OK;
  });
}

int wrnnt_device_address(const int* gpu, void* pinned, void** address) {
  return device_address({nullptr, nullptr, *gpu, 1}, pinned, address);
}

int wrnnt_locate(const wrnnt_call* call, const int* rule, int* selected, int* places, int* count) {
  const Plan plan = plan_of(*call);
  WRNNT_TRY(with_batch(call, pass_of(*rule), [&](auto, auto, const auto& batch) {
    return run(Cpu{call->device}, plan.cells, 15, [&](Offset index, OneThread) {
      const Cell cell = locate(plan, int(index));
      selected[index] = *rule == WRNNT_OCCUPIED ? is_occupied(batch, cell)
                                                : cell.live && keep_if_reachable(batch, cell);
    });
  }));
  int found = 0;
  for (int index = 0; index < plan.cells; ++index) {
    if (selected[index]) selected[found++] = index;
  }
  *count = found;
  return run(Cpu{call->device}, found, 5, [&](Offset row, OneThread) {
    const Cell cell = locate(plan, selected[row]);
    const Offset n = cell.utterance;
    const Utterance& utterance = plan.utterances[n];
    const int frame = cell.live ? utterance.begin_frame + cell.frame : 0;
    const int position = cell.live ? utterance.begin_position + cell.position : 0;
    const bool has_label = cell.live && label_at(plan, utterance, cell.position) != kNoLabel;
    const bool padded = !has_flat_labels(plan);
    int* place = places + 5 * row;
    place[0] = cell.index;
    place[1] = int(n);
    place[2] = padded ? int(n * plan.layout.frames + frame) : 0;
    place[3] = padded ? int(n * plan.layout.positions + position) : 0;
    place[4] = has_label ? utterance.first_label + cell.position : -1;
  });
}
