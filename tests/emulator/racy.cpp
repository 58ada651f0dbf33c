// A loop with a planted race, which the build for ThreadSanitizer must expose however small it is.
#include "cpu/parallel.h"

WRNNT_API int run(int race) {
  const wrnnt_device device = {nullptr, nullptr, -1, 1};
  long long flags[2] = {};
  wrnnt::run(wrnnt::Cpu{device}, 2, 1, [&](auto item, auto) { flags[race ? 0 : item] = 1; });
  return int(flags[0] + flags[1]);
}
