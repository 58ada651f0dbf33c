// The fused joint. Threads share out rows, and the compiler vectorises each eight columns.
#pragma once

#include "cpu/parallel.h"
#include "losses/joint.h"

namespace wrnnt {

// Calls visit(tile, row, octet) for every octet of some states, which share the tile's rows.
template <typename Tile, typename Visit>
int for_each_octet(Cpu cpu, const Tile& shared, StateRows rows, Visit visit) {
  const Offset cost = Offset(shared.hidden.count) * shared.joint.width / rows.count;
  return parallel_for(cpu, rows.count, cost, [&](Offset begin, Offset end) {
    const Tile tile = shared;  // a copy that no store can alias
    for (int row = rows.first + int(begin); row < rows.first + end; ++row) {
      for (int octet = 0; octet < tile.octets(); ++octet) visit(tile, row, octet);
    }
  });
}

template <typename State, typename Tile>
int write_hidden_rows(Cpu cpu, const Tile& shared) {
  const Offset cost = 2LL * shared.joint.width;
  return parallel_for(cpu, shared.hidden.count, cost, [&](Offset begin, Offset end) {
    const Tile tile = shared;
    for (Offset index = begin; index < end; ++index) {
      const HiddenRow row = tile.template hidden_row<State>(int(index));
      for (int octet = 0; octet < tile.octets(); ++octet) {
        tile.template write_hidden<State>(row, octet);
      }
    }
  });
}

template <typename Stored>
int joint_hidden(Cpu cpu, const JointTile<Stored>& tile) {
  return tile.has_wide_states() ? write_hidden_rows<RealOf<Stored>>(cpu, tile)
                                : write_hidden_rows<Stored>(cpu, tile);
}

template <typename Tile>
int joint_scatter(Cpu cpu, const Tile& shared) {
  const TileEnds ends = shared.ends();
  const int status =
      for_each_octet(cpu, shared, shared.encoder_rows(ends),
                     [](const Tile& tile, int row, int octet) { tile.scatter_frame(row, octet); });
  if (status != WRNNT_OK) return status;
  return for_each_octet(
      cpu, shared, shared.predictor_rows(ends),
      [&](const Tile& tile, int row, int octet) { tile.scatter_position(ends, row, octet); });
}

}  // namespace wrnnt
