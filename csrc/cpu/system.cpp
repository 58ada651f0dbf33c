#include "cpu/system.h"

#include <pthread.h>

#ifdef __linux__
#include <dlfcn.h>
#include <sched.h>
#include <sys/mman.h>
#endif

namespace wrnnt {
namespace {

constexpr int kMaxThreads = 256;

#ifdef __linux__
template <typename Function>
Function* openmp(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

// With OMP_PROC_BIND, torch's OpenMP pins the calling thread to one core, and new threads would
// inherit that. Its places are the cores that the process was given. Without binding it has none.
bool find_openmp_cores(cpu_set_t& cores) {
  static const auto count_places = openmp<int()>("omp_get_num_places");
  static const auto count_cores = openmp<int(int)>("omp_get_place_num_procs");
  static const auto list_cores = openmp<void(int, int*)>("omp_get_place_proc_ids");
  static const auto binding = openmp<int()>("omp_get_proc_bind");
  if (!count_places || !count_cores || !list_cores || !binding || binding() == 0) return false;
  CPU_ZERO(&cores);
  for (int place = 0; place < count_places(); ++place) {
    int listed[CPU_SETSIZE];
    const int count = count_cores(place);
    if (count > CPU_SETSIZE) return false;
    list_cores(place, listed);
    for (int i = 0; i < count; ++i) CPU_SET(listed[i], &cores);
  }
  return CPU_COUNT(&cores) > 0;
}
#endif

}  // namespace

void run_on_threads(int threads, void* (*work)(void*), void* shared) {
  pthread_t helpers[kMaxThreads];
  int started = 0;
  if (threads > 1) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
#ifdef __linux__
    cpu_set_t cores;
    if (find_openmp_cores(cores)) pthread_attr_setaffinity_np(&attributes, sizeof cores, &cores);
#endif
    while (started + 1 < threads && started < kMaxThreads &&
           pthread_create(&helpers[started], &attributes, work, shared) == 0) {
      ++started;
    }
    pthread_attr_destroy(&attributes);
  }
  work(shared);
  while (started > 0) pthread_join(helpers[--started], nullptr);
}

void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] long long bytes) {
#ifdef MADV_HUGEPAGE
  constexpr long long kHugePage = 2 << 20;
  const long long skipped = -reinterpret_cast<unsigned long long>(memory) % kHugePage;
  if (bytes < 2 * kHugePage) return;
  madvise(static_cast<char*>(memory) + skipped, (bytes - skipped) / kHugePage * kHugePage,
          MADV_HUGEPAGE);
#endif
}

}  // namespace wrnnt
