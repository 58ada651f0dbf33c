// Runs a kernel's threads as fibers, one block at a time.
//
// A thread runs alone until it shuffles, meets a barrier or ends, and a wavefront runs alone until
// its barrier. The order flips from launch to launch and block to block, so code that lacks a
// barrier reads stale data. A shuffle or barrier that only some threads reach aborts the process.
// Compile this file without sanitizers: they would take a switch of stacks for a fault.
#include "scheduler.h"

#include <stdio.h>

#include <algorithm>
#include <mutex>

#include "fiber.h"

namespace emulator {

Index threadIdx, blockIdx, blockDim, gridDim;

namespace {

enum Status { kRunnable, kShuffling, kAtBarrier, kDone };

struct Thread {
  Fiber fiber;
  Status status;
  int source;
  unsigned long long sent, received;
};

Thread threads[1024];
Kernel running;
const void* running_arguments;
int wavefront_lanes;
std::mutex one_launch;

void require(bool condition, const char* fault) {
  if (condition) return;
  fprintf(stderr, "emulator: %s, in block %u\n", fault, blockIdx.x);
  abort();
}

unsigned long long wait(Status status) {
  Thread& thread = threads[threadIdx.x];
  thread.status = status;
  thread.fiber.suspend();
  return thread.received;
}

void serve() {
  for (;;) {
    running(running_arguments);
    wait(kDone);
  }
}

void run_wavefront(int first, int end, bool reversed) {
  for (;;) {
    for (int i = first; i < end; ++i) {
      threadIdx.x = reversed ? first + end - 1 - i : i;
      if (threads[threadIdx.x].status == kRunnable) threads[threadIdx.x].fiber.resume<serve>();
    }
    int shuffling = 0;
    for (int i = first; i < end; ++i) {
      if (threads[i].status != kShuffling) continue;
      const int source = first + threads[i].source;
      require(source < end && threads[source].status == kShuffling, "shuffle from an idle lane");
      threads[i].received = threads[source].sent;
      ++shuffling;
    }
    if (shuffling == 0) return;
    // CUDA's full mask is a promise that all 32 lanes come; AMD's lanes may diverge.
    require(wavefront_lanes != 32 || shuffling == end - first, "shuffle by part of a warp");
    for (int i = first; i < end; ++i) {
      if (threads[i].status == kShuffling) threads[i].status = kRunnable;
    }
  }
}

void run_block(bool reversed) {
  const int count = blockDim.x, wavefronts = (count + wavefront_lanes - 1) / wavefront_lanes;
  for (;;) {
    for (int i = 0; i < count; ++i) threads[i].status = kRunnable;
    for (int i = 0; i < wavefronts; ++i) {
      const int first = (reversed ? wavefronts - 1 - i : i) * wavefront_lanes;
      run_wavefront(first, std::min(first + wavefront_lanes, count), reversed);
    }
    bool vote = false;
    for (int i = 0; i < count; ++i) {
      require(threads[i].status == threads[0].status, "barrier met by part of a block");
      vote |= threads[i].sent != 0;
    }
    if (threads[0].status == kDone) return;
    for (int i = 0; i < count; ++i) threads[i].received = vote;
  }
}

}  // namespace

void run(Kernel kernel, const void* arguments, unsigned blocks, unsigned block_threads, int lanes) {
  const std::lock_guard<std::mutex> lock(one_launch);
  [[maybe_unused]] const FiberHost host{};
  static unsigned launches;
  // not periodic, so each kernel sees both
  const bool flipped = __builtin_popcount(++launches) % 2;
  running = kernel;
  running_arguments = arguments;
  wavefront_lanes = lanes;
  gridDim.x = blocks;
  blockDim.x = block_threads;
  for (unsigned i = 0; i < blocks; ++i) {
    blockIdx.x = flipped ? blocks - 1 - i : i;
    run_block((i / 2 + flipped) % 2);
  }
}

unsigned long long shuffle(unsigned long long bits, int source, int width) {
  require(width <= wavefront_lanes, "shuffle wider than the wavefront");
  Thread& thread = threads[threadIdx.x];
  thread.sent = bits;
  thread.source = threadIdx.x % wavefront_lanes / width * width + unsigned(source) % width;
  return wait(kShuffling);
}

int barrier(int vote) {
  threads[threadIdx.x].sent = vote;
  return int(wait(kAtBarrier));
}

}  // namespace emulator
