// The fused joint. Parallel over rows. The compiler vectorises eight columns at a time.
#pragma once

#include "cpu/parallel.h"
#include "losses/joint.h"

namespace wrnnt {

// Calls visit(k, activation) for `count` octets from `begin`. Each loop has one activation, so that
// the compiler can hoist the branch out of it.
template <typename Visit>
WRNNT_INLINE void for_each_octet(const wrnnt_joint& joint, int begin, int count, Visit visit) {
  const int split = clamped(joint.tanh_from / kOctet - begin, 0, count);
  for (int k = 0; k < split; ++k) visit(k, joint.activation);
  for (int k = split; k < count; ++k) visit(k, WRNNT_TANH);
}

template <typename State, typename Tile>
int write_hidden_rows(Cpu cpu, const Tile& shared) {
  const Offset cost = 2LL * shared.joint.width;
  return parallel_for(cpu, shared.rows(), cost, [&](Offset begin, Offset end) {
    const Tile tile = shared;
    for (Offset index = begin; index < end; ++index) {
      const HiddenRow row = tile.template hidden_row<State>(int(index));
      for_each_octet(tile.joint, 0, tile.octets(), [&](int octet, int activation) {
        tile.template write_hidden<State>(row, octet, activation);
      });
      tile.write_ones(int(index));
    }
  });
}

template <typename Stored>
int joint_hidden(Cpu cpu, const JointTile<Stored>& tile) {
  return tile.has_wide_states() ? write_hidden_rows<RealOf<Stored>>(cpu, tile)
                                : write_hidden_rows<Stored>(cpu, tile);
}

constexpr int kSummedOctets = 32;  // few enough for their sums to stay in L1

// Calls visit(tile, row, begin, count) on slices of the octets of some states' rows.
template <typename Tile, typename Visit>
int for_each_slice(Cpu cpu, const Tile& shared, StateRows rows, Visit visit) {
  const Offset cost = Offset(shared.hidden.count) * shared.joint.width / rows.count;
  return parallel_for(cpu, rows.count, cost, [&](Offset begin, Offset end) {
    const Tile tile = shared;  // a copy that no store can alias
    for (int row = rows.first + int(begin); row < rows.first + end; ++row) {
      for (int octet = 0; octet < tile.octets(); octet += kSummedOctets) {
        visit(tile, row, octet, lesser(kSummedOctets, tile.octets() - octet));
      }
    }
  });
}

// Backpropagates a frame's rows through dropout and the activation, in place, and sums them.
template <typename State, typename Stored>
void scatter_frame(const JointTile<Stored>& tile, int encoder_row, int begin, int count) {
  const FrameRows frame = tile.frame_rows(encoder_row);
  if (frame.begin >= frame.end && tile.hidden.first > 0) return;
  Octet<RealOf<Stored>> encoder[kSummedOctets], sums[kSummedOctets];
  for (int k = 0; k < count; ++k) {
    encoder[k] = widen(tile.template octet_at<State>(tile.joint.encoder, encoder_row, begin + k));
    sums[k] = {};
  }
  for (int row = frame.begin; row < frame.end; ++row) {
    const int position = tile.cell_in(row) - frame.cell;
    const unsigned key = dropout_key(tile.joint, frame.utterance, frame.frame, position);
    const Octet<State>* predictor =
        &tile.template octet_at<State>(tile.joint.predictor, frame.predictor_row + position, begin);
    Octet<Stored>* units = tile.units_of(row) + begin;
    for_each_octet(tile.joint, begin, count, [&](int k, int activation) {
      const auto gradient = tile.input_gradient(encoder[k] + widen(predictor[k]), units[k], key,
                                                begin + k, activation);
      units[k] = narrow_all<Stored>(gradient);
      sums[k] = sums[k] + gradient;
    });
  }
  for (int k = 0; k < count; ++k)
    tile.store_sum(tile.encoder_gradient, encoder_row, begin + k, sums[k]);
}

// Sums a label position's rows, after scatter_frame has run on them.
template <typename Stored>
void scatter_position(const JointTile<Stored>& tile, PositionCells cells, int begin, int count) {
  if (cells.begin >= cells.end && tile.hidden.first > 0) return;
  Octet<RealOf<Stored>> sums[kSummedOctets];
  for (int k = 0; k < count; ++k) sums[k] = {};
  for (int frame = cells.begin; frame < cells.end; ++frame) {
    const int row = tile.row_at(cells, frame);
    if (row < 0) continue;
    for (int k = 0; k < count; ++k) sums[k] = sums[k] + widen(tile.units_of(row)[begin + k]);
  }
  for (int k = 0; k < count; ++k)
    tile.store_sum(tile.predictor_gradient, cells.predictor_row, begin + k, sums[k]);
}

template <typename Stored>
int joint_scatter(Cpu cpu, const JointTile<Stored>& shared) {
  const auto frames = shared.has_wide_states() ? scatter_frame<RealOf<Stored>, Stored>
                                               : scatter_frame<Stored, Stored>;
  const int status = for_each_slice(cpu, shared, shared.encoder_rows(), frames);
  if (status != WRNNT_OK) return status;
  const TileEnds ends = shared.ends();
  return for_each_slice(cpu, shared, shared.predictor_rows(ends),
                        [&](const JointTile<Stored>& tile, int row, int begin, int count) {
                          scatter_position(tile, tile.position_cells(ends, row), begin, count);
                        });
}

}  // namespace wrnnt
