// A parallel loop whose threads last for one call. With no pool there is no state for fork() to
// break, and no second OpenMP runtime beside torch's.
#pragma once

#include <pthread.h>

#include "common/scalar.h"

namespace wrnnt {

// Calls body(begin, end) on pieces of [0, count). `cost` is the rough nanoseconds an item takes.
// Pieces go to whichever thread is free, so results must not depend on who runs which.
template <typename Body>
void parallel_for(int threads, Offset count, Offset cost, Body body) {
  constexpr Offset kMaxThreads = 256;
  constexpr Offset kThreadCost = 30000;
  constexpr Offset kPieceCost = 50000;

  struct Work {
    Body& body;
    Offset count, piece, next;
  };
  cost = greater(cost, 1LL);
  // Long pieces keep threads off each other's pages, and enough of them even out the padding.
  const Offset piece = greater(kPieceCost / cost + 1, count / (32LL * greater(threads, 1)));
  Work work = {body, count, piece, 0};
  const auto drain = [](void* shared) -> void* {
    Work& work = *static_cast<Work*>(shared);
    for (;;) {
      const Offset begin = __atomic_fetch_add(&work.next, work.piece, __ATOMIC_RELAXED);
      if (begin >= work.count) return nullptr;
      work.body(begin, lesser(begin + work.piece, work.count));
    }
  };

  // Threads start one after another, so the best number is the root of the work over their cost.
  const Offset worthwhile = Offset(__builtin_sqrt(double(count) * double(cost) / kThreadCost));
  const Offset wanted = lesser(lesser(Offset(threads), count), lesser(worthwhile, kMaxThreads));
  pthread_t helpers[kMaxThreads];
  int started = 0;
  // If a thread cannot start, the others do its share.
  while (started + 1 < wanted && pthread_create(&helpers[started], nullptr, drain, &work) == 0) {
    ++started;
  }
  drain(&work);
  while (started > 0) pthread_join(helpers[--started], nullptr);
}

}  // namespace wrnnt
