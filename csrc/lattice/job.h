// A job is work that both back ends run from one source: a struct whose operator()(item, team) is
// called once for each item, in any order.
//
// The team is the threads that share one item. On the CPU it is always one thread. It has `lane`,
// `kSize`, `sum` and `maximum` over its lanes, and `sum_before` over the lower lanes.
#pragma once

namespace wrnnt {

// Each job names one of these as its kTeam.
constexpr int kOneThread = 1;
constexpr int kWarp = 32;

}  // namespace wrnnt
