// A GPU that computes nothing. Preloaded under a CUDA build of torch, it stands in for the CUDA
// runtime and driver, cuBLAS, NCCL and NVML. No kernel runs, and every read of the device gives 0.
// A function that no file here defines does nothing, and succeeds.
#pragma once
#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <stdlib.h>
#include <string.h>

// device.py reads these, by the names in this list.
enum counter {
  KERNELS,
  HOST_WAITS,
  DEVICE_BYTES,
  PINNED_BYTES,
  ALL_GATHERS,
  ALL_GATHER_BYTES,
  REDUCE_SCATTERS,
  REDUCE_SCATTER_BYTES,
  ALL_REDUCES,
  ALL_REDUCE_BYTES,
  COUNTERS
};
extern long null_gpu_counters[COUNTERS];
void count(enum counter counter, long amount);

// The variable NULL_GPU_<name>, read at each call so that a forked rank can have its own.
long setting(const char *name, long otherwise);
// The code in the file $NULL_GPU_FAULTS/<kind>.<RANK>, or 0.
int fault(const char *kind);
int collective_is_stuck(void);
extern int launch_has_blocked;

void *new_handle(void);
cudaError_t remember(cudaError_t error);
cudaError_t start_driver(void);
size_t device_memory(void);
extern __thread int current_device;
