// The entry points of the fused joint.
#include "cpu/joint.h"

#include "abi/dispatch.h"
#include "cpu/bounds.h"

using namespace wrnnt;

namespace {

template <typename Stored>
JointTile<Stored> tile_of(const wrnnt_call& call, const wrnnt_joint& joint,
                          const wrnnt_hidden& hidden) {
  return {plan_of(call), joint, hidden, nullptr, nullptr, RealOf<Stored>(joint.keep_scale)};
}

template <int kJumps, typename Device, typename Real>
int bound_arcs(Device device, const Batch<Real>& batch, const wrnnt_joint& joint) {
  using Bounds = JointBounds<Real, kJumps>;
  const int frame_blocks = int(divide_up(batch.layout.frames, Bounds::kFrames));
  const int position_blocks = int(divide_up(batch.layout.positions, Bounds::kPositions));
  const Offset blocks = Offset(batch.layout.utterances) * frame_blocks * position_blocks;
  if (blocks > 0x7fffffff) return WRNNT_TOO_LARGE;
  return joint_bounds(device, blocks,
                      Bounds{batch, joint, Real(joint.keep_scale), frame_blocks, position_blocks});
}

template <typename Device, typename Real>
int select_cells(Device device, const Batch<Real>& batch, const Selector& selector) {
  const wrnnt_layout& layout = batch.layout;
  const Offset frames = Offset(layout.utterances) * layout.frames, cost = 15LL * layout.positions;
  if (selector.selection.rule == WRNNT_UNPROVEN) {
    WRNNT_TRY(run(device, frames, cost, SumBounded<Real>{batch, selector}));
    WRNNT_TRY(run(device, layout.utterances, layout.frames, CheckProof<Real>{batch, selector}));
    if (batch.topology == WRNNT_CONSTRAINED) {
      WRNNT_TRY(run(device, batch.cells, 10, ConstrainLabels<Real>{batch, true}));
    }
  }
  WRNNT_TRY(run(device, frames, cost, MarkCells<Real>{batch, selector}));
  WRNNT_TRY(run(device, layout.utterances, layout.frames, CountCells{batch, selector}));
  return run(device, 1, layout.utterances, CountBatch{selector, layout.utterances});
}

}  // namespace

int wrnnt_joint_bounds(const wrnnt_call* call, const wrnnt_joint* joint) {
  return with_batch(call, Pass::kForward, [&](auto device, auto, const auto& batch) {
    return batch.jump_count ? bound_arcs<kJumpsAtOnce>(device, batch, *joint)
                            : bound_arcs<0>(device, batch, *joint);
  });
}

int wrnnt_select(const wrnnt_call* call, const wrnnt_selection* selection) {
  return with_batch(call, pass_of(selection->rule), [&](auto device, auto, const auto& batch) {
    return select_cells(device, batch, Selector{*selection});
  });
}

int wrnnt_list_selected(const wrnnt_call* call, const wrnnt_selection* selection) {
  return on_device(call, [&](auto device) {
    const wrnnt_layout& layout = call->problem.layout;
    return run(device, Offset(layout.utterances) * layout.frames, layout.positions,
               ListCells{plan_of(*call), {*selection}});
  });
}

int wrnnt_copy_matrices(const wrnnt_call* call, const wrnnt_copy* first, const wrnnt_copy* second) {
  return with_dtype(call, [&](auto device, auto stored) {
    const CopyMatrices<RealOf<decltype(stored)>> job = {*first, second ? *second : wrnnt_copy{}};
    return run(device, Offset(job.first.rows) + job.second.rows, 2LL * first->columns, job);
  });
}

int wrnnt_joint_hidden(const wrnnt_call* call, const wrnnt_joint* joint,
                       const wrnnt_hidden* hidden) {
  return with_dtype(call, [&](auto device, auto stored) {
    return joint_hidden(device, tile_of<decltype(stored)>(*call, *joint, *hidden));
  });
}

int wrnnt_dropout_mask(const wrnnt_call* call, const wrnnt_joint* joint, const int* first_column,
                       void* kept) {
  return on_device(call, [&](auto device) {
    const wrnnt_layout& layout = call->problem.layout;
    const WriteDropoutMask job = {layout, *joint, static_cast<Octet<unsigned char>*>(kept),
                                  *first_column / kOctet};
    return run(device, Offset(layout.utterances) * layout.frames * layout.positions, joint->width,
               job);
  });
}

int wrnnt_joint_scatter(const wrnnt_call* call, const wrnnt_joint* joint,
                        const wrnnt_hidden* hidden, void* encoder_gradient,
                        void* predictor_gradient) {
  if (hidden->count == 0) return WRNNT_OK;
  return with_dtype(call, [&](auto device, auto stored) {
    auto tile = tile_of<decltype(stored)>(*call, *joint, *hidden);
    tile.encoder_gradient = encoder_gradient;
    tile.predictor_gradient = predictor_gradient;
    return joint_scatter(device, tile);
  });
}
