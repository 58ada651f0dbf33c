// A job is a loop body that the CPU and the GPU run from one source: a struct whose
// operator()(item, team) is called once for each item, in any order.
//
// The team is the threads that share one item: one thread, or one warp. On the CPU it is always one
// thread. It has `lane` (the thread's index), `kSize`, the reductions `sum` and `maximum`, and
// `sum_before`, an exclusive prefix sum.
#pragma once

namespace wrnnt {

// Each job names one of these as its kTeam.
constexpr int kOneThread = 1;
constexpr int kWarp = 32;

}  // namespace wrnnt
