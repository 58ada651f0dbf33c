// The entry points of the fused joint.
#include "cpu/joint.h"

#include "abi/dispatch.h"

using namespace wrnnt;

namespace {

template <typename Stored>
JointTile<Stored> tile_of(const wrnnt_call& call, const wrnnt_joint& joint,
                          const wrnnt_hidden& hidden) {
  return {plan_of(call), joint, hidden, nullptr, nullptr, RealOf<Stored>(joint.keep_scale)};
}

}  // namespace

int wrnnt_select_reachable(const wrnnt_call* call, int* selected) {
  return with_batch(call, Pass::kForward, [&](auto device, auto real, const auto& batch) {
    return run(device, batch.cells, 15, SelectReachable<decltype(real)>{batch, selected});
  });
}

int wrnnt_select_occupied(const wrnnt_call* call, int* selected) {
  return with_batch(call, Pass::kBackward, [&](auto device, auto real, const auto& batch) {
    return run(device, batch.cells, 15, SelectOccupied<decltype(real)>{batch, selected});
  });
}

int wrnnt_list_selected(const wrnnt_call* call, const int* ranks, int* cells) {
  return on_device(call, [&](auto device) {
    return run(device, plan_of(*call).cells, 2, ListSelected{ranks, cells});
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
