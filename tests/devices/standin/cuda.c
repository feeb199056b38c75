/* A strict stand-in for libcuda.so.1, for the real cuda-bindings to call.
 *
 * It turns the mistakes that a real driver punishes only sometimes into certain failures:
 *  - the host cannot touch a device address, and new memory is full of 0xCD;
 *  - queued work runs only when something waits for it, so an early read sees stale bytes;
 *  - a wrong context, an overrun, or two streams racing for the same bytes is a "violation";
 *  - whatever is still allocated at exit is a "leak".
 * With $STANDIN_STAGE_US, each upload, kernel and download also takes that long, on its own engine.
 * It appends these, and a line for each context, copy and kernel, to the file $STANDIN_LOG.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "cards.h"

enum {
  OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, NO_DEVICE = 100,
  INVALID_DEVICE = 101, INVALID_CONTEXT = 201, INVALID_HANDLE = 400, NOT_FOUND = 500,
  ILLEGAL_ADDRESS = 700, CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED = 901
};
enum Kind { MEMORY, MAPPING, PINNED, STREAM, DEFAULT_STREAM, EVENT, GRAPH };
static const char *kind_names[] = {"memory", "mapping", "pinned", "stream", "", "event", "graph"};

typedef struct Op {
  enum { COPY, DOUBLE, WAIT } type;
  char *target, *source;
  size_t size;
  struct Thing *awaited;
  long number, awaited_number;
  struct Op *next;
} Op;

typedef struct Thing {
  enum Kind kind;
  int device, fd, capturing, spoilt;
  char *address, *bytes; /* Memory: the address given out, and where the bytes really are. */
  size_t size;
  Op *queue, *captured;
  struct Thing *stream; /* An event: where it was recorded, and after which operation. */
  long number, done_us; /* When a stream's work, or that before an event, will have ended. */
  struct Thing *next;
} Thing;

typedef struct { long magic, pid, fd, size, card, unused[3]; } IpcHandle;
#define MAGIC 0x57a9d19

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Thing *things, *legacy_streams[CARDS];
static int started, visible[CARDS], device_count, contexts[CARDS], sticky;
static long op_count;
static __thread int *context_stack[32], depth, owed_ms;
static __thread long wake_us;
static __thread Thing *thread_streams[CARDS];

static void note(const char *format, ...) {
  static FILE *log;
  const char *path = getenv("STANDIN_LOG");
  if (!log && !(path && (log = fopen(path, "ae")))) return;
  flockfile(log);
  va_list arguments;
  va_start(arguments, format);
  vfprintf(log, format, arguments);
  va_end(arguments);
  fputc('\n', log);
  fflush(log);
  funlockfile(log);
}

static int current(void) { return depth && context_stack[depth - 1] ? context_stack[depth - 1] - contexts : -1; }

static long now_us(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static long later(long a, long b) { return a > b ? a : b; }

enum Engine { UPLOADS, KERNELS, DOWNLOADS };

static void take_time(Thing *stream, enum Engine engine) {
  static long free_us[CARDS][3];
  const char *stage = getenv("STANDIN_STAGE_US");
  if (!stage || stream->capturing) return;
  long start = later(now_us(), later(stream->done_us, free_us[stream->device][engine]));
  stream->done_us = free_us[stream->device][engine] = start + atol(stage);
  note("timed %d %ld %ld", engine, start, stream->done_us);
}

/* Kernels take their time here, outside the lock, so that two cards can work at once. */
static void unlock(int *unused) {
  pthread_mutex_unlock(&lock);
  if (owed_ms) usleep(owed_ms * 1000);
  if (wake_us) usleep(later(0, wake_us - now_us()));
  owed_ms = wake_us = 0;
}

#define REFUSE(code, why) return note("violation %s: %s", __func__, why), code
#define LOCKED __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&lock)
#define IN_CONTEXT \
  LOCKED; \
  if (sticky) return sticky; \
  if (current() < 0) REFUSE(INVALID_CONTEXT, "no context is current")
#define OWN(thing) \
  if (!thing) REFUSE(INVALID_HANDLE, "no such " #thing); \
  if (thing->device != current()) REFUSE(INVALID_CONTEXT, #thing " of another GPU")
#define ON_STREAM(handle) \
  IN_CONTEXT; \
  Thing *stream = find_stream(handle); \
  OWN(stream)

static Thing *create(enum Kind kind) {
  Thing *thing = calloc(1, sizeof *thing);
  *thing = (Thing){.kind = kind, .device = current(), .next = things};
  return things = thing;
}

/* The record itself is kept, since queued waits may still point to it. */
static void forget(Thing *thing) {
  Thing **link = &things;
  while (*link != thing) link = &(*link)->next;
  *link = thing->next;
}

static Thing *find(void *handle, enum Kind kind) {
  for (Thing *thing = things; thing; thing = thing->next)
    if (thing == handle && thing->kind == kind) return thing;
  return NULL;
}

static Thing *find_stream(void *handle) {
  if ((size_t)handle > 2) return find(handle, STREAM);
  Thing **slot = ((size_t)handle == 2 ? thread_streams : legacy_streams) + current();
  return *slot ? *slot : (*slot = create(DEFAULT_STREAM));
}

static Thing *find_memory(char *address, size_t size) {
  for (Thing *thing = things; thing; thing = thing->next)
    if (thing->kind <= MAPPING && address >= thing->address && address + size <= thing->address + thing->size)
      return thing;
  return NULL;
}

/* Running queued work */

static int overlap(char *a, size_t a_size, char *b, size_t b_size) { return a && b && a < b + b_size && b < a + a_size; }

static void check_race(Op *op) {
  for (Thing *stream = things; stream; stream = stream->next)
    for (Op *other = stream->queue; other && other->number < op->number; other = other->next)
      if (overlap(other->target, other->size, op->source, op->size) ||
          overlap(other->target, other->size, op->target, op->size) ||
          overlap(other->source, other->size, op->target, op->size))
        note("violation race: memory was used before another stream had finished with it");
}

static void run_until(Thing *stream, long number) {
  while (stream->queue && stream->queue->number <= number) {
    Op *op = stream->queue;
    stream->queue = op->next;
    if (op->type == WAIT) run_until(op->awaited, op->awaited_number);
    else check_race(op);
    if (op->type == COPY) memmove(op->target, op->source, op->size);
    if (op->type == DOUBLE) {
      for (size_t i = 0; i < op->size / sizeof(float); i++) ((float *)op->target)[i] = 2 * ((float *)op->source)[i];
      const char *delay = getenv("STANDIN_SLOW_MS");
      if (delay && visible[stream->device] == 1) owed_ms += atoi(delay);
      note("kernel %d", visible[stream->device]);
    }
    free(op);
  }
}

static void run_device(int with_non_blocking) {
  if (with_non_blocking) note("device-wide wait");
  for (Thing *stream = things; stream; stream = stream->next)
    if (stream->device == current() && (with_non_blocking || stream->kind == DEFAULT_STREAM))
      run_until(stream, op_count);
}

static int enqueue(Thing *stream, Op op) {
  Op **link = stream->capturing ? &stream->captured : &stream->queue;
  while (*link) link = &(*link)->next;
  op.number = ++op_count;
  op.next = NULL;
  *link = memcpy(malloc(sizeof op), &op, sizeof op);
  return OK;
}

/* Devices and contexts */

int cuInit(unsigned flags) {
  LOCKED;
  const char *setting = getenv("CUDA_VISIBLE_DEVICES");
  char *rest = strdupa(setting ? setting : "0,1"), *entry;
  while (!started && device_count < CARDS && (entry = strsep(&rest, ",")) && *entry) {
    int found = -1;
    for (int i = 0; i < CARDS; i++)
      if (entry[1] ? !strncmp(entry, device_name(i), strlen(entry)) : *entry == '0' + i) found = i;
    if (found < 0) break;
    visible[device_count++] = found;
  }
  started = 1;
  return device_count ? OK : NO_DEVICE;
}

#define VALID(device) \
  if (!started) return NOT_INITIALIZED; \
  if (device < 0 || device >= device_count) return INVALID_DEVICE

int cuDriverGetVersion(int *version) { return *version = 13000, OK; }
int cuDeviceGetCount(int *count) { return *count = device_count, started ? OK : NOT_INITIALIZED; }
int cuDeviceGet(int *device, int ordinal) { VALID(ordinal); return *device = ordinal, OK; }
int cuDeviceGetName(char *name, int size, int device) { VALID(device); return strncpy(name, cards[visible[device]].name, size), OK; }
int cuDeviceGetUuid_v2(char *uuid, int device) { VALID(device); return memset(uuid, cards[visible[device]].uuid_byte, 16), OK; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  VALID(device);
  if (attribute != 75 && attribute != 76) return INVALID_VALUE;
  return *value = attribute == 75 ? cards[visible[device]].major : cards[visible[device]].minor, OK;
}

int cuDevicePrimaryCtxRetain(int **context, int device) {
  VALID(device);
  LOCKED;
  if (!contexts[device]++) note("context %d", visible[device]);
  return *context = contexts + device, OK;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  VALID(device);
  return *flags = 0, *active = contexts[device] > 0, OK;
}

int cuCtxPushCurrent_v2(int *context) {
  if (context < contexts || context >= contexts + CARDS || depth == 32) REFUSE(INVALID_CONTEXT, "bad context");
  return context_stack[depth++] = context, OK;
}

int cuCtxPopCurrent_v2(int **context) {
  if (!depth) REFUSE(INVALID_CONTEXT, "no context is current");
  depth--;
  if (context) *context = context_stack[depth];
  return OK;
}

int cuCtxSetCurrent(int *context) { return depth += !depth, context_stack[depth - 1] = context, OK; }
int cuCtxGetCurrent(int **context) { return *context = depth ? context_stack[depth - 1] : NULL, OK; }
int cuCtxGetDevice(int *device) { return (*device = current()) < 0 ? INVALID_CONTEXT : OK; }
int cuDeviceCanAccessPeer(int *can, int device, int peer) { VALID(device); VALID(peer); return *can = device != peer, OK; }
int cuCtxEnablePeerAccess(int *peer, unsigned flags) { IN_CONTEXT; return note("peer access %d %d", current(), (int)(peer - contexts)), OK; }
int cuCtxSynchronize(void) { IN_CONTEXT; return run_device(1), OK; }
int cuCtxGetStreamPriorityRange(int *least, int *greatest) { IN_CONTEXT; return *least = 0, *greatest = -5, OK; }
int cuGetErrorName(int code, const char **name) { return *name = "CUDA_ERROR_OF_THE_STAND_IN", OK; }
int cuGetErrorString(int code, const char **text) { return cuGetErrorName(code, text); }

/* Memory */

static char *map(enum Kind kind, int fd, size_t size) {
  Thing *memory = create(kind);
  memory->fd = fd;
  memory->size = size;
  memory->bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (kind == MEMORY) memset(memory->bytes, 0xCD, size < 1 << 20 ? size : 1 << 20);
  return memory->address = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static int unmap(char *address, enum Kind kind) {
  IN_CONTEXT;
  Thing *memory = find_memory(address, 1);
  OWN(memory);
  if (memory->address != address || memory->kind != kind) REFUSE(INVALID_VALUE, "not that kind of allocation");
  run_device(1);
  munmap(memory->bytes, memory->size);
  munmap(address, memory->size);
  close(memory->fd);
  return forget(memory), OK;
}

int cuMemAlloc_v2(char **address, size_t size) {
  IN_CONTEXT;
  if (!size) return INVALID_VALUE;
  size_t used = size;
  for (Thing *thing = things; thing; thing = thing->next)
    if (thing->kind == MEMORY && thing->device == current()) used += thing->size;
  if (used > CARD_BYTES) return OUT_OF_MEMORY;
  int fd = memfd_create("device", MFD_CLOEXEC);
  if (fd < 0 || ftruncate(fd, size)) return OUT_OF_MEMORY;
  note("allocation %d", visible[current()]);
  return *address = map(MEMORY, fd, size), OK;
}

int cuMemFree_v2(char *address) { return note("free"), unmap(address, MEMORY); }
int cuIpcCloseMemHandle(char *address) { return note("unmapping"), unmap(address, MAPPING); }

int cuMemGetAddressRange_v2(char **base, size_t *size, char *address) {
  IN_CONTEXT;
  Thing *memory = find_memory(address, 1);
  if (!memory) return NOT_FOUND;
  if (base) *base = memory->address;
  if (size) *size = memory->size;
  return OK;
}

int cuMemHostAlloc(char **address, size_t size, unsigned flags) {
  IN_CONTEXT;
  Thing *pinned = create(PINNED);
  pinned->size = size;
  *address = pinned->address = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  memset(*address, 0xCD, size < 1 << 20 ? size : 1 << 20);
  return note("allocation pinned"), OK;
}

int cuMemFreeHost(char *address) {
  IN_CONTEXT;
  for (Thing *thing = things; thing; thing = thing->next)
    if (thing->kind == PINNED && thing->address == address)
      return run_device(1), munmap(address, thing->size), forget(thing), OK;
  REFUSE(INVALID_VALUE, "not pinned memory");
}

int cuIpcGetMemHandle(IpcHandle *handle, char *address) {
  IN_CONTEXT;
  Thing *memory = find_memory(address, 1);
  if (!memory || memory->kind == MAPPING) return INVALID_VALUE;
  OWN(memory);
  return *handle = (IpcHandle){MAGIC, getpid(), memory->fd, memory->size, visible[current()]}, OK;
}

int cuIpcOpenMemHandle_v2(char **address, IpcHandle handle, unsigned flags) {
  IN_CONTEXT;
  if (handle.magic != MAGIC) return INVALID_VALUE;
  if (handle.pid == getpid()) return INVALID_CONTEXT;
  if (handle.card != visible[current()]) return INVALID_DEVICE;
  char path[64];
  snprintf(path, sizeof path, "/proc/%ld/fd/%ld", handle.pid, handle.fd);
  int fd = open(path, O_RDWR | O_CLOEXEC);
  return fd < 0 ? INVALID_HANDLE : (note("mapping"), *address = map(MAPPING, fd, handle.size), OK);
}

/* Copies and kernels */

enum { HOST = -2, HERE = -3 };

static const char *locate(char **address, size_t size, int device) {
  if (device == HOST) return find_memory(*address, 1) ? "a device address for host memory" : NULL;
  Thing *memory = find_memory(*address, size);
  if (!memory) return "outside any allocation";
  if (memory->device != (device == HERE ? current() : device)) return "memory of another GPU";
  *address = memory->bytes + (*address - memory->address);
  return NULL;
}

static int transfer(int type, char *target, int to, char *source, int from, size_t size, void *handle) {
  ON_STREAM(handle);
  if (!size) return OK;
  const char *fault = locate(&target, size, to) ?: locate(&source, size, from);
  if (fault) REFUSE(INVALID_VALUE, fault);
  if (type == COPY) note("copy %s", from == HOST ? "up" : to == HOST ? "down" : "across");
  if (type == DOUBLE || from == HOST || to == HOST) take_time(stream, type == DOUBLE ? KERNELS : from == HOST ? UPLOADS : DOWNLOADS);
  return enqueue(stream, (Op){type, target, source, size});
}

static int finish(int status) { IN_CONTEXT; return run_device(0), status; }

int cuMemcpyHtoDAsync_v2(char *to, char *from, size_t size, void *stream) { return transfer(COPY, to, HERE, from, HOST, size, stream); }
int cuMemcpyDtoHAsync_v2(char *to, char *from, size_t size, void *stream) { return transfer(COPY, to, HOST, from, HERE, size, stream); }
int cuMemcpyDtoDAsync_v2(char *to, char *from, size_t size, void *stream) { return transfer(COPY, to, HERE, from, HERE, size, stream); }
int cuMemcpyHtoD_v2(char *to, char *from, size_t size) { return finish(cuMemcpyHtoDAsync_v2(to, from, size, NULL)); }
int cuMemcpyDtoH_v2(char *to, char *from, size_t size) { return finish(cuMemcpyDtoHAsync_v2(to, from, size, NULL)); }
/* As on a real GPU, this one returns before the copy is done. */
int cuMemcpyDtoD_v2(char *to, char *from, size_t size) { return cuMemcpyDtoDAsync_v2(to, from, size, NULL); }

int cuMemcpyPeerAsync(char *to, int *to_context, char *from, int *from_context, size_t size, void *stream) {
  return transfer(COPY, to, to_context - contexts, from, from_context - contexts, size, stream);
}

/* Streams, events and graphs */

int cuStreamCreateWithPriority(Thing **stream, unsigned flags, int priority) {
  IN_CONTEXT;
  return note("stream %d", priority), *stream = create(STREAM), OK;
}

int cuStreamCreate(Thing **stream, unsigned flags) { return cuStreamCreateWithPriority(stream, flags, 0); }
int cuStreamDestroy_v2(void *handle) { ON_STREAM(handle); return run_until(stream, op_count), forget(stream), OK; }

int cuStreamSynchronize(void *handle) {
  ON_STREAM(handle);
  if (stream->capturing) return stream->spoilt = 1, CAPTURE_UNSUPPORTED;
  wake_us = stream->done_us;
  return run_until(stream, op_count), OK;
}

#define WITH_EVENT(handle) \
  Thing *event = find(handle, EVENT); \
  if (!event) REFUSE(INVALID_HANDLE, "no such event")

int cuEventCreate(Thing **event, unsigned flags) { IN_CONTEXT; return *event = create(EVENT), OK; }
int cuEventDestroy_v2(void *handle) { IN_CONTEXT; WITH_EVENT(handle); return forget(event), OK; }

int cuEventRecord(void *handle, void *stream_handle) {
  ON_STREAM(stream_handle);
  WITH_EVENT(handle);
  OWN(event);
  return event->stream = stream, event->number = op_count, event->done_us = stream->done_us, OK;
}

int cuEventSynchronize(void *handle) {
  IN_CONTEXT;
  WITH_EVENT(handle);
  wake_us = event->done_us;
  if (event->stream) run_until(event->stream, event->number);
  return OK;
}

int cuStreamWaitEvent(void *stream_handle, void *handle, unsigned flags) {
  ON_STREAM(stream_handle);
  WITH_EVENT(handle);
  stream->done_us = later(stream->done_us, event->done_us);
  return event->stream ? enqueue(stream, (Op){WAIT, .awaited = event->stream, .awaited_number = event->number}) : OK;
}

int cuStreamBeginCapture_v2(void *handle, int mode) {
  ON_STREAM(handle);
  return stream->capturing = 1, stream->spoilt = 0, stream->captured = NULL, OK;
}

int cuStreamIsCapturing(void *handle, int *status) { ON_STREAM(handle); return *status = stream->capturing, OK; }

int cuStreamEndCapture(void *handle, Thing **graph) {
  ON_STREAM(handle);
  stream->capturing = 0;
  if (stream->spoilt) return CAPTURE_INVALIDATED;
  return *graph = create(GRAPH), (*graph)->captured = stream->captured, OK;
}

int cuGraphInstantiateWithFlags(Thing **executable, void *handle, unsigned long long flags) {
  IN_CONTEXT;
  Thing *graph = find(handle, GRAPH);
  OWN(graph);
  return *executable = create(GRAPH), (*executable)->captured = graph->captured, OK;
}

int cuGraphLaunch(void *handle, void *stream_handle) {
  ON_STREAM(stream_handle);
  Thing *graph = find(handle, GRAPH);
  OWN(graph);
  for (Op *op = graph->captured; op; op = op->next) enqueue(stream, *op);
  return note("graph launch"), OK;
}

int cuGraphDestroy(void *handle) {
  IN_CONTEXT;
  Thing *graph = find(handle, GRAPH);
  OWN(graph);
  return forget(graph), OK;
}

int cuGraphExecDestroy(void *handle) { return cuGraphDestroy(handle); }

/* The bindings ask for every function by its name without a version. */
int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long long flags, int *status) {
  void *self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  char newer[128];
  snprintf(newer, sizeof newer, "%s_v2", name);
  *function = dlsym(self, newer) ?: dlsym(self, name);
  if (status) *status = !*function;
  return OK;
}

/* The two kernels of the TensorRT double's kernels.ptx */

static char twice, touch;

int cuModuleLoadData(void **module, const char *text) { IN_CONTEXT; return *module = contexts + current(), OK; }
int cuModuleGetFunction(char **kernel, void *module, const char *name) { return *kernel = strcmp(name, "twice") ? &touch : &twice, OK; }

static int launch_touch(char *address, void *handle) {
  ON_STREAM(handle);
  if (!address) return sticky = ILLEGAL_ADDRESS, OK;
  if (locate(&address, 8, HERE)) REFUSE(INVALID_VALUE, "outside any allocation");
  return enqueue(stream, (Op){COPY, address, address, 8});
}

int cuLaunchKernel(char *kernel, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y, unsigned block_z,
                   unsigned shared, void *stream, char ***arguments, void **extra) {
  if (!x || !block_x) return INVALID_VALUE;
  if (kernel == &touch) return launch_touch(*arguments[0], stream);
  return transfer(DOUBLE, *arguments[0], HERE, *arguments[1], HERE, (size_t)*arguments[2] * sizeof(float), stream);
}

/* For the tests */

int standin_current_device(void) { return current(); }
void standin_set_sticky_error(int code) { sticky = code; }

int standin_live_count(void) {
  LOCKED;
  int count = 0;
  for (Thing *thing = things; thing; thing = thing->next) count += thing->kind != DEFAULT_STREAM;
  return count;
}

__attribute__((destructor)) static void report_leaks(void) {
  for (Thing *thing = things; thing && !sticky; thing = thing->next)
    if (thing->kind != DEFAULT_STREAM) note("leak %s", kind_names[thing->kind]);
}
