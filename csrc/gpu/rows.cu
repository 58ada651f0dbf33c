// Launches the kernels that pass over rows of scores. Their shapes follow from the bytes in a row.
#include "gpu/runtime.h"
// After the runtime, whose keywords they use.
#include "gpu/gradient.cuh"
#include "gpu/weigh.cuh"

using namespace wrnnt;

namespace {

// Enough to pay for the once-a-cell work and its latency, and little enough to balance the load.
constexpr Offset kWarpBytes = 32 << 10;
constexpr Offset kSpanBytes = 16 << 10;

template <typename Stored>
int weigh(const wrnnt_batch& batch, const wrnnt_tile& tile) {
  // The smallest group that takes a row in one round of loads. 16-bit rows are bound by arithmetic,
  // so once a group's loads fill two sectors, it takes more rounds to spread the cost of a row.
  const auto rounds = [](int group_bits) { return sizeof(Stored) == 2 && group_bits >= 2 ? 4 : 1; };
  const Offset packets = tile.columns / Packet<Stored>::kSize;
  int group_bits = 0;
  while ((1 << group_bits) < kWarp &&
         (rounds(group_bits) * kWeighPackets << group_bits) < packets) {
    ++group_bits;
  }

  int warp_rows = kWarp;
  const Offset row_bytes = batch.from_logits ? tile.columns * Offset(sizeof(Stored)) : 0;
  while (warp_rows > kWarp >> group_bits && warp_rows * row_bytes > kWarpBytes) warp_rows /= 2;

  const Offset blocks = divide_up(tile.rows, warp_rows * (kWeighThreads / kWarp));
  return launch(batch, weigh_kernel<Stored>, blocks, kWeighThreads, batch, tile, group_bits,
                warp_rows);
}

template <typename Stored>
int gradient(const wrnnt_batch& batch, const wrnnt_tile& tile) {
  constexpr int kSize = Packet<Stored>::kSize;
  const bool in_packets =
      tile.columns >= kSize && (!batch.from_logits || is_packet_aligned(tile.scores));
  // Whole cache lines, and few enough rows that each gets a thread wherever the span starts.
  constexpr Offset kLine = 128 / sizeof(Stored);
  const Offset most = (kGradientThreads - 1) * Offset(tile.columns);
  const int span = int(clamped(most / kLine * kLine, kLine, kSpanBytes / sizeof(Stored)));

  void (*kernel)(wrnnt_batch, wrnnt_tile, int) = gradient_kernel<Stored, 1>;
  if (in_packets) kernel = gradient_kernel<Stored, kSize>;
  const Offset blocks = divide_up(Offset(tile.rows) * tile.columns, span);
  return launch(batch, kernel, blocks, kGradientThreads, batch, tile, span);
}

}  // namespace

int wrnnt_weigh(const wrnnt_batch* batch, const wrnnt_tile* tile) {
  return with_dtype(batch->dtype,
                    [&](auto stored) { return weigh<decltype(stored)>(*batch, *tile); });
}

int wrnnt_gradient(const wrnnt_batch* batch, const wrnnt_tile* tile) {
  return with_dtype(batch->dtype,
                    [&](auto stored) { return gradient<decltype(stored)>(*batch, *tile); });
}
