// What tests set and read: settings, planted faults and counters.
#include "null_gpu.h"
#include <stdio.h>

long null_gpu_counters[COUNTERS];

void count(enum counter counter, long amount) {
  __atomic_add_fetch(&null_gpu_counters[counter], amount, __ATOMIC_RELAXED);
}

long setting(const char *name, long otherwise) {
  char variable[64];
  snprintf(variable, sizeof variable, "NULL_GPU_%s", name);
  const char *value = getenv(variable);
  return value ? atol(value) : otherwise;
}

int fault(const char *kind) {
  const char *folder = getenv("NULL_GPU_FAULTS"), *rank = getenv("RANK");
  if (!folder || !rank) return 0;
  char path[4096];
  snprintf(path, sizeof path, "%s/%s.%s", folder, kind, rank);
  FILE *file = fopen(path, "r");
  if (!file) return 0;
  int code = 0;
  if (fscanf(file, "%d", &code) != 1) code = 0;
  fclose(file);
  return code;
}

void *new_handle(void) {
  static long last = 0x1000;
  return (void *)__atomic_add_fetch(&last, 16, __ATOMIC_RELAXED);
}
