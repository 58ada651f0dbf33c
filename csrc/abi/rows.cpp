// The entry points for rows of scores: stages 1 and 3, and a whole forward pass.
#include "cpu/rows.h"

#include "abi/dispatch.h"

using namespace wrnnt;

int wrnnt_rows_to_arcs(const wrnnt_call* call, const wrnnt_rows* rows) {
  return with_dtype(call, [&](auto device, auto stored) -> int {
    using Stored = decltype(stored);
    using Real = RealOf<Stored>;
    const Batch<Real> batch = batch_of<Real>(*call, Pass::kForward);
    Batch<Real> by_cell = batch;
    if (has_regions(batch)) by_cell.options.delay_penalty = 0;  // PlaceArcs adds it
    WRNNT_TRY(is_hat(batch) ? rows_to_arcs<Stored, true>(device, by_cell, *rows)
                            : rows_to_arcs<Stored, false>(device, by_cell, *rows));
    if (batch.jump_count) {
      return run(device, rows->count, 30LL * batch.jump_count, WeighJumps<Real>{batch, *rows});
    }
    if (!has_regions(batch)) return WRNNT_OK;
    return run(device, batch.slots, 40, PlaceArcs<Real, RowArcs>{batch, {}});
  });
}

int wrnnt_rows_forward(const wrnnt_call* call, const wrnnt_indices* indices, const wrnnt_rows* rows,
                       int* faults, void* costs) {
  WRNNT_TRY(wrnnt_prepare(call, indices, faults));
  WRNNT_TRY(wrnnt_rows_to_arcs(call, rows));
  return wrnnt_sweep(call, costs);
}

int wrnnt_rows_gradient(const wrnnt_call* call, const wrnnt_rows* rows,
                        const wrnnt_incoming* incoming, void* gradient, void* durations_gradient) {
  return with_dtype(call, [&](auto device, auto stored) -> int {
    using Stored = decltype(stored);
    using Real = RealOf<Stored>;
    const Batch<Real> batch = batch_of<Real>(*call, Pass::kBackward);
    WRNNT_TRY(rows_gradient(device, batch, *rows, *incoming, static_cast<Stored*>(gradient)));
    if (!batch.jump_count) return WRNNT_OK;
    void* with_jumps = rows->durations ? durations_gradient : gradient;
    return run(device, rows->count, 30LL * batch.jump_count,
               JumpGradient<Real>{batch, *rows, *incoming, with_jumps});
  });
}
