/* Stands in for a variant's library: the three functions that the loader calls. */
#include <unistd.h>

#ifndef STATUS
#define STATUS 0
#endif

int probes;

int wrnnt_abi_version(void) { return ABI; }

const char* wrnnt_status_text(int status) { return status ? "no kernel image" : "ok"; }

int wrnnt_probe(int device) {
  (void)device;
  __sync_fetch_and_add(&probes, 1);
  usleep(20000); /* long enough for a second thread to arrive */
  return STATUS;
}
