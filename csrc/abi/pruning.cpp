// The entry points of pruning: choosing a band, and gathering its rows.
#include "abi/dispatch.h"

using namespace wrnnt;

namespace {

Plan plan_without_arrays(const wrnnt_call& call) {
  Arrays none(nullptr);
  return plan_in(call.problem, none);
}

template <int kCount, typename Device>
int prune(Device device, const Plan& plan, const wrnnt_integers& ranges, const void* lm,
          void* pruned, int* starts, int* fault, Offset bytes) {
  using Word = Packet<unsigned short, kCount>;
  const Offset words = bytes / Offset(sizeof(Word));
  return run(device, plan.cells, 10 + bytes / 8,
             PruneRows<Word>{plan, ranges, static_cast<const Word*>(lm), static_cast<Word*>(pruned),
                             starts, fault, words});
}

}  // namespace

int wrnnt_choose_ranges(const wrnnt_call* call, const wrnnt_integers* boundary, const void* px,
                        const void* py, int* starts, long long* ranges) {
  const wrnnt_integers edges = boundary ? *boundary : wrnnt_integers{};
  return with_dtype(call, [&](auto device, auto stored) -> int {
    using Real = RealOf<decltype(stored)>;
    const Plan plan = plan_without_arrays(*call);
    const wrnnt_layout& layout = plan.layout;
    WRNNT_TRY(run(device, Offset(layout.utterances) * layout.frames,
                  Offset(layout.positions) * plan.width,
                  FindBestStarts<Real>{plan, edges, static_cast<const Real*>(px),
                                       static_cast<const Real*>(py), starts}));
    WRNNT_TRY(run(device, layout.utterances, layout.frames, LinkStarts{plan, edges, starts}));
    return run(device, plan.cells, 3, WriteRanges{starts, ranges, plan.width});
  });
}

int wrnnt_prune(const wrnnt_call* call, const wrnnt_integers* ranges, const void* lm, void* pruned,
                int* starts, int* fault) {
  return with_dtype(call, [&](auto device, auto stored) {
    const Plan plan = plan_without_arrays(*call);
    const Offset bytes = plan.scores.vocabulary * Offset(sizeof stored);
    return bytes % 16 == 0 && is_packet_aligned(lm) && is_packet_aligned(pruned)
               ? prune<8>(device, plan, *ranges, lm, pruned, starts, fault, bytes)
               : prune<1>(device, plan, *ranges, lm, pruned, starts, fault, bytes);
  });
}

int wrnnt_prune_gradient(const wrnnt_call* call, const int* starts, const void* incoming,
                         void* gradient) {
  return with_dtype(call, [&](auto device, auto stored) {
    using Stored = decltype(stored);
    const Plan plan = plan_without_arrays(*call);
    const Offset spans = divide_up(plan.scores.vocabulary, kPruneSpan);
    const Offset rows = Offset(plan.layout.utterances) * plan.layout.positions;
    return run(device, rows * spans, 50 + 50LL * plan.cells / (rows + 1),
               SumPrunedRows<Stored>{plan, starts, static_cast<const Stored*>(incoming),
                                     static_cast<Stored*>(gradient), spans});
  });
}
