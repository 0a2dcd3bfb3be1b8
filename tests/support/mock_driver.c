/* A stand-in for libcuda.so.1 that keeps the rules in NVIDIA's documentation of the calls that it has.
 * Device memory is host memory. Kernels are counted and not run; copies and host functions are run, or
 * recorded in a graph. Tests set and read the variables named mock_*.
 */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { INVALID = 1, NO_CONTEXT = 201, NOT_SUPPORTED = 801, UNSAFE_IN_CAPTURE = 900, INVALIDATED = 901 };
enum { RELAXED = 2, MOST = 256, CLUSTER_ATTRIBUTE = 4, PDL_ATTRIBUTE = 6 };

int mock_version = 13000, mock_architecture = 90, mock_has_pools = 1, mock_current_device = -1;
int mock_captures_to_fail;
int mock_blocks, mock_modules, mock_device_waits, mock_kernels, mock_pdl_kernels, mock_cluster_kernels;
int mock_captures, mock_replays, mock_shared_limit;
char mock_image[512]; /* the start of the latest module */

typedef struct {
  void (*function)(void*);
  void* data;
  void *to, *from;
  size_t size;
} Node;
typedef struct {
  void (*destroy)(void*);
  void* data;
  int references;
} Object;
typedef struct {
  Node nodes[MOST];
  Object* objects[MOST];
  int node_count, object_count, mode, is_spoilt;
  uint64_t id;
} Graph;
typedef struct {
  Graph* capture;
  uint64_t id;
} Stream;
typedef struct {
  int id;
  _Alignas(8) unsigned value[16];
} Attribute;
typedef struct {
  unsigned sizes[7];
  Stream* stream;
  Attribute* attributes;
  unsigned attribute_count;
} Launch;

static Graph* capturing; /* there is one capture at a time */
static __thread int thread_mode;
static uint64_t next_id = 3;

static Graph* capture_of(Stream* stream) { return (uintptr_t)stream > 2 ? stream->capture : NULL; }
static int spoil(void) { return capturing->is_spoilt = 1, UNSAFE_IN_CAPTURE; }
static int check_safe(void) {
  return capturing != NULL && capturing->mode != RELAXED && thread_mode != RELAXED ? spoil() : 0;
}
static void run(const Node* node) {
  if (node->function != NULL) node->function(node->data);
  if (node->size > 0) memmove(node->to, node->from, node->size);
}
static int enqueue(Stream* stream, Node node) {
  Graph* graph = capture_of(stream);
  if (graph == NULL) return run(&node), 0;
  if (graph->is_spoilt || graph->node_count == MOST) return INVALIDATED;
  graph->nodes[graph->node_count++] = node;
  return 0;
}

int cuDriverGetVersion(int* version) { return *version = mock_version, 0; }
int cuDeviceGetCount(int* count) { return *count = 2, 0; }
int cuDeviceGetName(char* name) { return strcpy(name, "Mock GPU"), 0; }
int cuDeviceTotalMem_v2(size_t* bytes) { return *bytes = 1 << 30, 0; }
int cuGetErrorString(int status, const char** words) { return *words = status ? "a mock error" : "", 0; }
/* A real NVRTC asks for this, to share the driver's cache. */
int cuGetExportTable(const void** table) { return *table = NULL, NOT_SUPPORTED; }
int cuCtxGetCurrent(void** context) {
  return *context = mock_current_device < 0 ? NULL : &mock_current_device, 0;
}
int cuCtxGetDevice(int* device) { return (*device = mock_current_device) < 0 ? NO_CONTEXT : 0; }
int cuDeviceGetAttribute(int* value, int name) {
  switch (name) {
    case 16: return *value = 132, 0;
    case 75: return *value = mock_architecture / 10, 0;
    case 76: return *value = mock_architecture % 10, 0;
    case 81: return *value = 228 << 10, 0;
    case 97: return *value = 227 << 10, 0;
    case 115: return *value = mock_has_pools, 0;
    default: return *value = 1 << 20, 0;
  }
}
int cuCtxSynchronize(void) { return ++mock_device_waits, capturing != NULL ? spoil() : 0; }

int cuMemAlloc_v2(void** address, size_t size) {
  if (check_safe()) return UNSAFE_IN_CAPTURE;
  ++mock_blocks;
  return posix_memalign(address, 256, size);
}
int cuMemFree_v2(void* address) { return free(address), --mock_blocks, 0; }
int cuMemHostAlloc(void** address, size_t size) { return cuMemAlloc_v2(address, size); }
int cuMemFreeHost(void* address) { return cuMemFree_v2(address); }
int cuMemPoolCreate(void** pool) { return *pool = &mock_has_pools, mock_has_pools ? 0 : NOT_SUPPORTED; }
int cuMemAllocFromPoolAsync(void** address, size_t size) { return cuMemAlloc_v2(address, size); }
int cuMemFreeAsync(void* address) { return cuMemFree_v2(address); }
int cuMemcpyAsync(void* to, void* from, size_t size, Stream* stream) {
  return enqueue(stream, (Node){.to = to, .from = from, .size = size});
}

int cuStreamCreate(Stream** stream) {
  *stream = calloc(1, sizeof(Stream));
  return (*stream)->id = next_id++, 0;
}
int cuStreamGetId(Stream* stream, uint64_t* id) { return *id = (uintptr_t)stream > 2 ? stream->id : 1, 0; }
int cuStreamSynchronize(Stream* stream) { return capture_of(stream) != NULL ? spoil() : check_safe(); }
int cuEventQuery(void) { return check_safe(); }
int cuEventSynchronize(void) { return check_safe(); }
/* An event would tie a capture to work outside it. */
int cuEventRecord(void* event, Stream* stream) { return capture_of(stream) != NULL ? spoil() : 0; }
int cuStreamWaitEvent(Stream* stream) { return capture_of(stream) != NULL ? spoil() : 0; }
int cuEventElapsedTime(float* milliseconds) { return *milliseconds = 1, 0; }

int cuModuleLoadData(void** module, const char* image) {
  strncpy(mock_image, image, sizeof mock_image - 1);
  return *module = mock_image, ++mock_modules, 0;
}
int cuModuleUnload(void) { return --mock_modules, 0; }
int cuFuncSetAttribute(void* function, int name, int value) {
  if (name == 8) mock_shared_limit = value;
  return 0;
}
static void count_kernel(void* unused) { ++mock_kernels; }
int cuLaunchKernelEx(const Launch* launch) {
  for (unsigned i = 0; i < launch->attribute_count; ++i) {
    const int id = launch->attributes[i].id;
    if (id == PDL_ATTRIBUTE && mock_version < 12030 && capture_of(launch->stream) != NULL) return spoil();
    mock_pdl_kernels += id == PDL_ATTRIBUTE;
    mock_cluster_kernels += id == CLUSTER_ATTRIBUTE;
  }
  return enqueue(launch->stream, (Node){count_kernel});
}
int cuLaunchHostFunc(Stream* stream, void (*function)(void*), void* data) {
  return enqueue(stream, (Node){function, data});
}

int cuThreadExchangeStreamCaptureMode(int* mode) {
  const int before = thread_mode;
  return thread_mode = *mode, *mode = before, 0;
}
int cuStreamBeginCapture_v2(Stream* stream, int mode) {
  capturing = stream->capture = calloc(1, sizeof(Graph));
  capturing->mode = mode;
  capturing->id = next_id++;
  capturing->is_spoilt = mock_captures_to_fail-- > 0;
  return ++mock_captures, 0;
}
int cuStreamIsCapturing(Stream* stream, int* status) {
  const Graph* graph = capture_of(stream);
  return *status = graph == NULL ? 0 : graph->is_spoilt ? 2 : 1, 0;
}
int cuStreamGetCaptureInfo_v2(Stream* stream, int* status, uint64_t* id, Graph** graph) {
  if ((*graph = capture_of(stream)) != NULL) *id = (*graph)->id;
  return cuStreamIsCapturing(stream, status);
}
int cuUserObjectCreate(Object** object, void* data, void (*destroy)(void*), int references, int flags) {
  *object = malloc(sizeof(Object));
  **object = (Object){destroy, data, references};
  return flags == 1 ? 0 : INVALID;
}
int cuUserObjectRelease(Object* object, int count) {
  if ((object->references -= count) == 0) object->destroy(object->data), free(object);
  return 0;
}
int cuGraphRetainUserObject(Graph* graph, Object* object, int count, int is_moved) {
  graph->objects[graph->object_count++] = object;
  return object->references += !is_moved, count == 1 ? 0 : INVALID;
}
int cuGraphDestroy(Graph* graph) {
  for (int i = 0; i < graph->object_count; ++i) cuUserObjectRelease(graph->objects[i], 1);
  return free(graph), 0;
}
int cuGraphExecDestroy(Graph* graph) { return cuGraphDestroy(graph); }
int cuStreamEndCapture(Stream* stream, Graph** graph) {
  *graph = stream->capture;
  capturing = stream->capture = NULL;
  return (*graph)->is_spoilt ? cuGraphDestroy(*graph), *graph = NULL, INVALIDATED : 0;
}
int cuGraphInstantiateWithFlags(Graph** instance, const Graph* graph) {
  *instance = memcpy(malloc(sizeof(Graph)), graph, sizeof(Graph));
  for (int i = 0; i < graph->object_count; ++i) ++graph->objects[i]->references;
  return 0;
}
int cuGraphLaunch(const Graph* graph, Stream* stream) {
  if (capture_of(stream) != NULL) return spoil();
  for (int i = 0; i < graph->node_count; ++i) run(&graph->nodes[i]);
  return ++mock_replays, 0;
}
