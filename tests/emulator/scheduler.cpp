// Runs a kernel's threads as fibers, one block at a time.
//
// A thread runs alone until it shuffles, meets a barrier or ends, and a wavefront runs alone until
// its barrier. The order flips from launch to launch and block to block, so code that lacks a
// barrier reads stale data. A shuffle or barrier that only some threads reach aborts the process.
// WRNNT_EMULATED_LANES sets the wavefront's size. Compile this file without sanitizers: they would
// take a switch of stacks for a fault.
#include <hip/hip_runtime.h>
#include <stdio.h>
#include <stdlib.h>
#include <ucontext.h>

#include <algorithm>
#include <mutex>

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace {

constexpr int kMaxThreads = 1024;
constexpr size_t kStackBytes = 256 << 10;

enum Status { kRunnable, kShuffling, kAtBarrier, kDone };

struct Fiber {
  void* resume[5];
  bool started;
  Status status;
  int source;
  unsigned long long sent, received;
};

Fiber fibers[kMaxThreads];
void* scheduler[5];
const std::function<void()>* running;
std::mutex one_launch;
thread_local hipError_t last_error;

void require(bool condition, const char* fault) {
  if (condition) return;
  fprintf(stderr, "emulator: %s, in block %u\n", fault, blockIdx.x);
  abort();
}

[[gnu::noinline]] void jump(void** to) { __builtin_longjmp(to, 1); }

// Unlike swapcontext, this makes no system call.
[[gnu::noinline]] unsigned long long pause(Status status) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.status = status;
  if (!__builtin_setjmp(fiber.resume)) jump(scheduler);
  return fibers[threadIdx.x].received;
}

void serve() {
  for (;;) {
    (*running)();
    pause(kDone);
  }
}

[[gnu::noinline]] void start_fiber() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = malloc(kStackBytes);
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, serve, 0);
  setcontext(&context);
}

[[gnu::noinline]] void run_thread(int thread) {
  threadIdx.x = thread;
  if (__builtin_setjmp(scheduler)) return;
  if (fibers[thread].started) jump(fibers[thread].resume);
  fibers[thread].started = true;
  start_fiber();
}

void run_wavefront(int first, int end, bool reversed, bool whole_shuffles) {
  for (;;) {
    for (int i = first; i < end; ++i) {
      const int thread = reversed ? first + end - 1 - i : i;
      if (fibers[thread].status == kRunnable) run_thread(thread);
    }
    int shuffling = 0;
    for (int thread = first; thread < end; ++thread) {
      Fiber& fiber = fibers[thread];
      if (fiber.status != kShuffling) continue;
      const int source = first + fiber.source;
      require(source < end && fibers[source].status == kShuffling, "shuffle from an idle lane");
      fiber.received = fibers[source].sent;
      ++shuffling;
    }
    if (shuffling == 0) return;
    require(!whole_shuffles || shuffling == end - first, "shuffle by part of a warp");
    for (int thread = first; thread < end; ++thread) {
      if (fibers[thread].status == kShuffling) fibers[thread].status = kRunnable;
    }
  }
}

int lanes() {
  static const char* const text = getenv("WRNNT_EMULATED_LANES");
  static const int count = text ? atoi(text) : 32;
  return count;
}

void run_block(bool reversed) {
  const int threads = blockDim.x, wavefronts = (threads + lanes() - 1) / lanes();
  for (;;) {
    for (int thread = 0; thread < threads; ++thread) fibers[thread].status = kRunnable;
    for (int i = 0; i < wavefronts; ++i) {
      const int first = (reversed ? wavefronts - 1 - i : i) * lanes();
      // CUDA's full mask is a promise that all 32 lanes come; AMD's lanes may diverge.
      run_wavefront(first, std::min(first + lanes(), threads), reversed, lanes() == 32);
    }
    bool vote = false;
    for (int thread = 0; thread < threads; ++thread) {
      require(fibers[thread].status == fibers[0].status, "barrier met by part of a block");
      vote |= fibers[thread].sent != 0;
    }
    if (fibers[0].status == kDone) return;
    for (int thread = 0; thread < threads; ++thread) fibers[thread].received = vote;
  }
}

}  // namespace

hipError_t hipGetLastError() {
  const hipError_t error = last_error;
  last_error = 0;
  return error;
}

void emulator::launch(dim3 grid, dim3 block, const std::function<void()>& kernel) {
  if (grid.x == 0 || grid.x > 0x7fffffff || block.x == 0 || block.x > kMaxThreads) {
    last_error = 1;
    return;
  }
  const std::lock_guard<std::mutex> lock(one_launch);
  static unsigned launches;
  const bool flipped = __builtin_popcount(++launches) % 2;  // no period for kernels to fall into
  running = &kernel;
  gridDim = grid;
  blockDim = block;
  for (unsigned i = 0; i < grid.x; ++i) {
    blockIdx.x = flipped ? grid.x - 1 - i : i;
    run_block((i / 2 + flipped) % 2);
  }
}

unsigned long long emulator::shuffle(unsigned long long bits, int source, int width) {
  require(width <= lanes(), "shuffle wider than the wavefront");
  Fiber& fiber = fibers[threadIdx.x];
  fiber.sent = bits;
  fiber.source = threadIdx.x % lanes() / width * width + unsigned(source) % width;
  return pause(kShuffling);
}

int emulator::barrier(int vote) {
  fibers[threadIdx.x].sent = vote;
  return int(pause(kAtBarrier));
}
