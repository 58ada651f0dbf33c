// The backward pass: stage 3, for each source of scores.
#include "abi/dispatch.h"
#include "cpu/rows.h"
#include "cpu/simple.h"

using namespace wrnnt;

namespace {

template <typename Stored, typename Device, typename Real>
int differentiate_rows(Device device, const Batch<Real>& batch, const wrnnt_rows& rows,
                       const wrnnt_gradients& out) {
  WRNNT_TRY(rows_gradient(device, batch, rows, out.incoming, static_cast<Stored*>(out.first)));
  if (!batch.jump_count) return WRNNT_OK;
  void* with_jumps = rows.durations ? out.second : out.first;
  return run(device, rows.count, 30LL * batch.jump_count,
             JumpGradient<Real>{batch, rows, out.incoming, with_jumps});
}

template <typename Device, typename Real>
int differentiate_sums(Device device, const Batch<Real>& batch, const wrnnt_sums& sums,
                       const wrnnt_gradients& out) {
  const SimpleGrid<Real> grid = {batch, sums, out.incoming, out.first, out.second, out.unigram};
  const Offset rows = batch.layout.utterances * input_rows(batch);
  WRNNT_TRY(run(device, rows, 30LL * batch.width, FindSumGradients<Real>{grid}));
  WRNNT_TRY(run(device, rows, 3LL * batch.width, SumArcGradients<Real>{grid}));
  return input_gradients(device, grid);
}

}  // namespace

int wrnnt_backward(const wrnnt_call* call, const void* scores, const wrnnt_gradients* out) {
  return with_dtype(call, [&](auto device, auto stored) -> int {
    using Stored = decltype(stored);
    const auto batch = batch_of<RealOf<Stored>>(*call, Pass::kBackward);
    switch (batch.scores.source) {
      case WRNNT_ROWS:
        return differentiate_rows<Stored>(device, batch, *static_cast<const wrnnt_rows*>(scores),
                                          *out);
      case WRNNT_SUMS:
        return differentiate_sums(device, batch, *static_cast<const wrnnt_sums*>(scores), *out);
      default:
        return write_occupancies(device, batch, out->incoming, out->first, out->second);
    }
  });
}
