/* Stands in for NVIDIA's driver. FAKE_DRIVER is its version and GPUs, as in "12020 86 75".
   FAKE_INIT is what cuInit does: "hang", "crash", "exit", "chatter" or a status to return. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int word(int index) {
  char* text = getenv("FAKE_DRIVER");
  long value = 0;
  while (text && index-- >= 0) value = strtol(text, &text, 10);
  return (int)value;
}

int cuDriverGetVersion(int* version) {
  *version = word(0);
  return 0;
}

int cuInit(unsigned flags) {
  const char* action = getenv("FAKE_INIT") ? getenv("FAKE_INIT") : "0";
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  (void)flags;
#ifdef STUB
  return 34;
#endif
  if (!strcmp(action, "hang")) {
    signal(SIGTERM, SIG_IGN);
    sleep(600);
  }
  if (!strcmp(action, "crash")) *(volatile int*)NULL = 0;
  if (!strcmp(action, "exit")) exit(7);
  if (!strcmp(action, "chatter")) {
    fputs("{\"[driver] \xff no newline", stdout);
    fflush(stdout);
  }
  if (atoi(action)) return atoi(action);
  return word(1) && !(visible && !*visible) ? 0 : 100;
}

int cuDeviceGetCount(int* count) {
  for (*count = 0; word(*count + 1);) ++*count;
  return 0;
}

int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal + 1;
  return 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = attribute == 75 ? word(device) / 10 : word(device) % 10;
  return attribute == 75 || attribute == 76 ? 0 : 1;
}
