// Included first in the build for ThreadSanitizer. The library would give the tests' small batches
// to one thread, which cannot race. Here neighbouring items always go to different threads.
#pragma once

#include "cpu/parallel.h"

namespace wrnnt {

template <typename Body>
struct AsShipped : Body {};

template <typename Body>
constexpr bool kAsShipped = false;
template <typename Body>
constexpr bool kAsShipped<AsShipped<Body>> = true;

// The constraint makes this a better match than the library's own loop.
template <typename Body>
  requires(!kAsShipped<Body>)
int parallel_for(Cpu cpu, Offset count, Offset cost, Body body) {
  constexpr int kThreads = 3;
  if (count * cost > 5000000) {  // enough for the library's loop to share out, so test that too
    wrnnt_device device = cpu.device;
    device.threads = kThreads;
    return parallel_for(Cpu{device}, count, cost, AsShipped<Body>{body});
  }
  struct Work {
    Body& body;
    Offset count, next_thread;
  } work = {body, count, 0};
  const auto share = [](void* shared) -> void* {
    Work& work = *static_cast<Work*>(shared);
    const Offset first = __atomic_fetch_add(&work.next_thread, 1, __ATOMIC_RELAXED);
    for (Offset item = first; item < work.count; item += kThreads) work.body(item, item + 1);
    return nullptr;
  };
  run_on_threads(kThreads, share, &work);
  return WRNNT_OK;
}

}  // namespace wrnnt
