// Collectives are counted and reach no peer, so one process can be any rank of any world. Faults:
//   late_peer   the next collective starts, and never ends unless it is aborted
//   nccl        the same, and the communicator has that asynchronous error, as when a peer has died
//               (with kernels.c's `full`, only once a launch has blocked)
//   nccl_init   making a communicator gives that code
// NULL_GPU_NCCL_WORDS is NCCL's account of its last error.
#include "null_gpu.h"

typedef struct {
  char bytes[128];
} unique_id;
typedef struct {
  int ranks;
} communicator;

static int waiting, aborted;

int collective_is_stuck(void) { return waiting && !aborted; }

static int collective(void) {
  waiting |= fault("late_peer") || fault("nccl");
  return 0;
}

static size_t width(int data_type) {
  static const size_t widths[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return widths[data_type];
}

static int connect(communicator **made, int ranks) {
  *made = malloc(sizeof **made);
  (*made)->ranks = ranks;
  return fault("nccl_init");
}

int ncclGetUniqueId(unique_id *id) { return memset(id, 1, sizeof *id), 0; }
int ncclCommInitRankConfig(communicator **made, int ranks) { return connect(made, ranks); }
int ncclCommInitRankScalable(communicator **made, int ranks) { return connect(made, ranks); }

int ncclCommGetAsyncError(communicator *peers, int *error) {
  *error = fault("full") && !launch_has_blocked ? 0 : fault("nccl");
  return 0;
}

int ncclCommAbort(communicator *peers) { return aborted = 1, 0; }
const char *ncclGetLastError(communicator *peers) { return getenv("NULL_GPU_NCCL_WORDS") ?: ""; }

// Bytes are those of the whole tensor: what is gathered, or what is reduced.
int ncclAllGather(void *from, void *to, size_t values, int data_type, communicator *peers) {
  count(ALL_GATHERS, 1);
  count(ALL_GATHER_BYTES, values * width(data_type) * peers->ranks);
  return collective();
}

int ncclReduceScatter(void *from, void *to, size_t values, int data_type, int operation,
                      communicator *peers) {
  count(REDUCE_SCATTERS, 1);
  count(REDUCE_SCATTER_BYTES, values * width(data_type) * peers->ranks);
  return collective();
}

int ncclAllReduce(void *from, void *to, size_t values, int data_type) {
  count(ALL_REDUCES, 1);
  count(ALL_REDUCE_BYTES, values * width(data_type));
  return collective();
}
