// Device memory is address space alone, so that the host touching it is a segmentation fault.
#include "null_gpu.h"
#include <pthread.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

#define MAX_REGIONS 65536
#define GUARD_BYTES 4096
// Some versions of Linux refuse a pin of twice as much.
#define MAX_PIN_BYTES (1L << 30)

enum kind { DEVICE, PINNED, REGISTERED, RESERVED };
struct region {
  char *start;
  size_t bytes;
  enum kind kind;
};
static struct region regions[MAX_REGIONS];
static int region_count;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static int on_host(enum kind kind) { return kind == PINNED || kind == REGISTERED; }

static void account(enum kind kind, long bytes) {
  if (kind != RESERVED) count(on_host(kind) ? PINNED_BYTES : DEVICE_BYTES, bytes);
}

static void add_region(void *start, size_t bytes, enum kind kind) {
  pthread_mutex_lock(&lock);
  if (region_count == MAX_REGIONS) abort();
  regions[region_count++] = (struct region){start, bytes, kind};
  pthread_mutex_unlock(&lock);
  account(kind, bytes);
}

// The region that holds the pointer, with no start if there is none.
static struct region find_region(const void *pointer, int remove) {
  struct region found = {0};
  pthread_mutex_lock(&lock);
  for (int i = region_count; i-- && !found.start;) {
    // Only our own regions end in a guard. Where a registered one ends, the next may begin.
    size_t reach = regions[i].bytes + (regions[i].kind != REGISTERED);
    if ((size_t)((char *)pointer - regions[i].start) >= reach) continue;
    found = regions[i];
    if (remove) regions[i] = regions[--region_count];
  }
  pthread_mutex_unlock(&lock);
  return found;
}

static cudaError_t allocate(void **pointer, size_t bytes, enum kind kind) {
  int access = on_host(kind) ? PROT_READ | PROT_WRITE : PROT_NONE;
  *pointer = mmap(0, bytes + GUARD_BYTES, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*pointer == MAP_FAILED) return remember(cudaErrorMemoryAllocation);
  add_region(*pointer, bytes, kind);
  return cudaSuccess;
}

static cudaError_t release(void *pointer) {
  struct region region = find_region(pointer, 1);
  if (!region.start) return cudaSuccess;
  account(region.kind, -region.bytes);
  if (region.kind != REGISTERED) munmap(region.start, region.bytes + GUARD_BYTES);
  return cudaSuccess;
}

// A real card loses some to its context and to NCCL's buffers: NULL_GPU_OVERHEAD_MIB.
static long free_bytes(void) {
  return device_memory() - null_gpu_counters[DEVICE_BYTES] - (setting("OVERHEAD_MIB", 0) << 20);
}

cudaError_t cudaMalloc(void **pointer, size_t bytes) {
  if ((long)bytes > free_bytes()) return remember(cudaErrorMemoryAllocation);
  return allocate(pointer, bytes, DEVICE);
}

cudaError_t cudaHostAlloc(void **pointer, size_t bytes, unsigned flags) {
  return remember(fault("pin")) ?: allocate(pointer, bytes, PINNED);
}

// The fault `pin` refuses, and `slow_pin` holds the call for as long as it is planted.
cudaError_t cudaHostRegister(void *pointer, size_t bytes, unsigned flags) {
  while (fault("slow_pin")) usleep(1000);
  cudaError_t error = fault("pin");
  if (bytes > MAX_PIN_BYTES) error = cudaErrorInvalidValue;
  if (find_region(pointer, 0).kind == REGISTERED) error = cudaErrorHostMemoryAlreadyRegistered;
  if (!error) add_region(pointer, bytes, REGISTERED);
  return remember(error);
}

cudaError_t cudaFree(void *pointer) { return release(pointer); }
cudaError_t cudaFreeHost(void *pointer) { return release(pointer); }
cudaError_t cudaHostUnregister(void *pointer) { return release(pointer); }

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
  *free = free_bytes();
  *total = device_memory();
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
  struct region region = find_region(pointer, 0);
  *attributes = (struct cudaPointerAttributes){.device = current_device};
  if (region.start) attributes->type = on_host(region.kind) ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
  return cudaSuccess;
}

int cuPointerGetAttribute(uint64_t *device_pointer, int which, uint64_t pointer) {
  *device_pointer = pointer;
  return find_region((void *)pointer, 0).start ? cudaSuccess : cudaErrorInvalidValue;
}

// Whole pages are handed back, and then read as 0, so a full-size checkpoint takes no memory.
static void zero(char *start, size_t bytes) {
  size_t page = getpagesize(), head = -(uintptr_t)start % page;
  if (head > bytes) head = bytes;
  size_t tail = (bytes - head) % page;
  memset(start, 0, head);
  memset(start + bytes - tail, 0, tail);
  if (bytes > head + tail) madvise(start + head, bytes - head - tail, MADV_DONTNEED);
}

// CUDA wants a copy to lie within one registration, or outside all of them.
static int crosses_a_pin(char *start, size_t bytes) {
  int crosses = 0;
  pthread_mutex_lock(&lock);
  for (int i = 0; i < region_count && !crosses; i++) {
    char *first = regions[i].start, *end = first + regions[i].bytes;
    int overlaps = regions[i].kind == REGISTERED && start < end && first < start + bytes;
    crosses = overlaps && (start < first || end < start + bytes);
  }
  pthread_mutex_unlock(&lock);
  return crosses;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (kind != cudaMemcpyDeviceToHost || !bytes) return cudaSuccess;
  if (crosses_a_pin(to, bytes)) return remember(cudaErrorInvalidValue);
  zero(to, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
  return cudaStreamSynchronize(0) ?: cudaMemcpyAsync(to, from, bytes, kind, 0);
}

// Expandable segments: address space, and pieces of memory to map into it. A handle is its size.
int cuMemAddressReserve(void **pointer, size_t bytes) {
  return fault("reserve") ?: allocate(pointer, bytes, RESERVED);
}

int cuMemAddressFree(void *pointer, size_t bytes) { return release(pointer); }
int cuMemGetAllocationGranularity(size_t *bytes) { return *bytes = 2 << 20, 0; }

int cuMemCreate(size_t *handle, size_t bytes) {
  if ((long)bytes > free_bytes()) return cudaErrorMemoryAllocation;
  count(DEVICE_BYTES, *handle = bytes);
  return 0;
}

int cuMemRelease(size_t handle) {
  count(DEVICE_BYTES, -handle);
  return 0;
}
