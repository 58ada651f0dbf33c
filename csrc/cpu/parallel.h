// The CPU back end's parallel loop, whose threads last for one call. There is no thread pool for
// fork() to break, and no second OpenMP runtime beside torch's.
#pragma once

#include "abi/warp_rnnt.h"
#include "cpu/system.h"
#include "numeric/scalar.h"

namespace wrnnt {

struct Cpu {
  const wrnnt_device& device;
};

// Calls body(begin, end) on pieces of [0, count). `cost` is the rough nanoseconds an item takes.
// Pieces go to whichever thread is free, so results must not depend on who runs which.
template <typename Body>
int parallel_for(Cpu cpu, Offset count, Offset cost, Body body) {
  constexpr Offset kThreadCost = 30000;
  constexpr Offset kLeastPieceCost = 50000, kMostPieceCost = 20000000;

  struct Work {
    Body& body;
    const int* cancel;
    Offset count, piece, next;

    bool cancelled() const { return cancel && __atomic_load_n(cancel, __ATOMIC_RELAXED); }
  };
  cost = greater(cost, 1LL);
  const Offset threads = greater(cpu.device.threads, 1);
  // Long pieces keep threads off each other's pages. Short ones balance the load of padded batches,
  // and let a call be cancelled.
  const Offset piece =
      clamped(count / (32 * threads), kLeastPieceCost / cost + 1, kMostPieceCost / cost + 1);
  Work work = {body, cpu.device.cancel, count, piece, 0};
  const auto drain = [](void* shared) -> void* {
    Work& work = *static_cast<Work*>(shared);
    while (!work.cancelled()) {
      const Offset begin = __atomic_fetch_add(&work.next, work.piece, __ATOMIC_RELAXED);
      if (begin >= work.count) break;
      work.body(begin, lesser(begin + work.piece, work.count));
    }
    return nullptr;
  };

  // Threads start one after another, so the best number is sqrt(work / the cost of starting one).
  const Offset worthwhile = Offset(__builtin_sqrt(double(count) * double(cost) / kThreadCost));
  run_on_threads(int(lesser(lesser(threads, count), worthwhile)), drain, &work);
  return work.cancelled() ? WRNNT_CANCELLED : WRNNT_OK;
}

// The team of lattice/job.h.
struct OneThread {
  static constexpr int kSize = 1, lane = 0;

  template <typename T>
  T sum(T value) const {
    return value;
  }

  int sum_before(int) const { return 0; }

  template <typename T>
  T maximum(T value) const {
    return value;
  }
};

template <typename Job>
int run(Cpu cpu, Offset items, Offset cost, const Job& job) {
  return parallel_for(cpu, items, cost, [&](Offset begin, Offset end) {
    for (Offset item = begin; item < end; ++item) job(item, OneThread());
  });
}

template <typename T>
void prepare_output(Cpu, T* array, Offset count) {
  prefer_huge_pages(array, count * Offset(sizeof(T)));
}

}  // namespace wrnnt
