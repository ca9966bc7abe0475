// The part of CUDA's driver that rollflow uses. Any other call, a blocking one or a launch of one
// of candle's kernels for instance, reaches NVIDIA's stub and fails.
//
// A stream's work waits until an event forces it, so a missing dependency reads NaN.
// EMULATOR_MEMORY is a GPU's size in bytes, and EMULATOR_GPUS their number; a process uses one.

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <deque>
#include <fstream>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "emulator.h"

using Work = std::function<void()>;

struct Queue {
    std::deque<Work> pending;
    size_t finished = 0;
};

// The end of what had been queued on a stream.
struct CUevent_st {
    std::shared_ptr<Queue> queue;
    size_t position = 0;

    bool has_passed() const { return !queue || queue->finished >= position; }
    void force() const {
        while (!has_passed()) {
            queue->pending.front()();
            queue->pending.pop_front();
            queue->finished++;
        }
    }
};

namespace {

// Larger buffers are left untouched, so that a test can span gigabytes without using them.
constexpr size_t MOST_POISONED = 16 << 20;

std::recursive_mutex driver;
thread_local CUcontext current;
std::map<const char*, size_t> live, pinned;
size_t used_bytes, polls, stalls, captures, queued_graphs, graph_launches, downloaded_bytes;
size_t allocations_until_refusal = -1;

size_t memory_bytes = strtoull(getenv("EMULATOR_MEMORY") ?: "17179869184", nullptr, 10);

bool contains(const std::map<const char*, size_t>& ranges, const void* at, size_t bytes) {
    const char* start = static_cast<const char*>(at);
    auto range = ranges.upper_bound(start);
    return range != ranges.begin() && (--range, start + bytes <= range->first + range->second);
}

struct Buffer {
    size_t bytes;
    char* start;
    CUgraph graph;

    Buffer(size_t bytes, CUgraph graph) : bytes(bytes), graph(graph) {
        void* block = aligned_alloc(256, bytes / 256 * 256 + 3 * GUARD_BYTES);
        start = static_cast<char*>(block) + GUARD_BYTES;
        memset(start - GUARD_BYTES, POISON, GUARD_BYTES);
        memset(start + bytes, POISON, GUARD_BYTES);
    }
    ~Buffer() { free(start - GUARD_BYTES); }
    void poison() { memset(start, POISON, bytes <= MOST_POISONED ? bytes : 0); }
};

std::map<CUdeviceptr, std::shared_ptr<Buffer>> allocated;

}  // namespace

struct CUgraph_st {
    std::vector<Work> nodes;
};

struct CUstream_st {
    std::shared_ptr<Queue> queue = std::make_shared<Queue>();
    CUgraph capture = nullptr;
};

static thread_local bool is_capturing;

void fault(const char* why) {
    fprintf(stderr, "emulator: %s\n", why);
    _Exit(70);
}

bool is_untouched(const void* start, size_t bytes) {
    const auto* first = static_cast<const unsigned char*>(start);
    return std::all_of(first, first + bytes, [](int byte) { return byte == POISON; });
}

void require_device_memory(const void* start, size_t bytes) {
    require(contains(live, start, bytes), "an access is outside every live allocation");
}

void enqueue(CUstream stream, Work work) {
    const std::lock_guard lock(driver);
    if (stream->capture) return stream->capture->nodes.push_back(std::move(work));
    stream->queue->pending.push_back(std::move(work));
}

std::map<std::string, CUfunc_st>& kernels() {
    static std::map<std::string, CUfunc_st> all;
    return all;
}

template <class Body>
static CUresult call(Body body) {
    const std::lock_guard lock(driver);
    polls = 0;
    if constexpr (std::is_void_v<decltype(body())>) {
        return body(), CUDA_SUCCESS;
    } else {
        return body();
    }
}

// Calls that need no context, calls that do, and those that would also break a capture.
#define FREE(...) { return call([&] { __VA_ARGS__; }); }
#define BOUND(...) FREE(require(current, "no context is current"); __VA_ARGS__)
#define UNCAPTURED(...) BOUND(require(!is_capturing, "a call is illegal in a capture"); __VA_ARGS__)

template <class Handle>
static Handle token() { return reinterpret_cast<Handle>(8); }

static void copy(void* to, const void* from, size_t bytes, CUstream stream, const void* host) {
    require(!host || (!stream->capture && contains(pinned, host, bytes)),
            "a copy with the host is pageable or captured");
    enqueue(stream, [=] {
        require(!host || contains(pinned, host, bytes), "pinned memory was freed while in use");
        if (to != host) require_device_memory(to, bytes);
        if (from != host) require_device_memory(from, bytes);
        memcpy(to, from, bytes);
    });
}

extern "C" {

// For tests: how often the host waited for the last graph that it had queued, and so on.
size_t emulator_stalls() { return stalls; }
size_t emulator_graph_launches() { return graph_launches; }
size_t emulator_downloaded_bytes() { return downloaded_bytes; }
size_t emulator_used_bytes() { return used_bytes; }
void emulator_set_memory(size_t bytes) { memory_bytes = bytes; }
// Lets this many allocations pass, then refuses all until it is called again.
void emulator_refuse_allocations_after(size_t count) { allocations_until_refusal = count; }

CUresult cuInit(unsigned) FREE()
CUresult cuGetErrorString(CUresult, const char** text) FREE(*text = "the emulator's refusal")
CUresult cuDeviceGetCount(int* count) FREE(*count = atoi(getenv("EMULATOR_GPUS") ?: "1"))
CUresult cuDeviceGet(CUdevice* device, int ordinal) FREE(*device = ordinal)
CUresult cuDeviceGetName(char* name, int length, CUdevice) FREE(strncpy(name, "emulator", length))
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) FREE(*context = token<CUcontext>())
CUresult cuDevicePrimaryCtxRelease(CUdevice) FREE()
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = current, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) FREE(current = context)
CUresult cuCtxSynchronize() BOUND(require(captures == 0, "a context was waited for in a capture"))

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) FREE(
    *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
                 ? 8
                 : attribute == CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool* pool, CUdevice) FREE(*pool = token<CUmemoryPool>())
CUresult cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute, void*) BOUND()
CUresult cuMemPoolTrimTo(CUmemoryPool, size_t) UNCAPTURED()
CUresult cuDeviceGraphMemTrim(CUdevice) UNCAPTURED()
CUresult cuMemGetInfo(size_t* free, size_t* total) BOUND(
    *total = memory_bytes;
    *free = *total - used_bytes)

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream stream) BOUND(
    if (allocations_until_refusal == 0 || bytes > memory_bytes - used_bytes)
        return CUDA_ERROR_OUT_OF_MEMORY;
    allocations_until_refusal--;
    used_bytes += bytes;
    const auto buffer = std::make_shared<Buffer>(bytes, stream->capture);
    allocated[*address = CUdeviceptr(buffer->start)] = buffer;
    enqueue(stream, [=] { buffer->poison(), live[buffer->start] = bytes; });
    return CUDA_SUCCESS)

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) FREE(
    const auto buffer = allocated.extract(address).mapped();
    require(buffer->graph == stream->capture,
            "memory outlives its capture, or is freed in another");
    used_bytes -= buffer->bytes;
    enqueue(stream, [=] {
        require(is_untouched(buffer->start - GUARD_BYTES, GUARD_BYTES) &&
                    is_untouched(buffer->start + buffer->bytes, GUARD_BYTES),
                "a kernel wrote outside a buffer");
        buffer->poison(), live.erase(buffer->start);
    }))

CUresult cuMemHostAlloc(void** start, size_t bytes, unsigned) UNCAPTURED(
    *start = memset(malloc(bytes), POISON, bytes);
    pinned[static_cast<char*>(*start)] = bytes)
CUresult cuMemFreeHost(void* start) UNCAPTURED(pinned.erase(static_cast<char*>(start)); free(start))

// There is no other process's GPU memory to share, so a handle is the name of a file.
CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle handle, unsigned) UNCAPTURED(
    std::ifstream file(std::string(handle.reserved, sizeof handle), std::ios::binary);
    if (!file) return CUDA_ERROR_INVALID_VALUE;
    const std::string bytes(std::istreambuf_iterator<char>(file), {});
    char* start = static_cast<char*>(memcpy(malloc(bytes.size()), bytes.data(), bytes.size()));
    live[start] = bytes.size(), *address = CUdeviceptr(start);
    return CUDA_SUCCESS)
CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* bytes, CUdeviceptr address) BOUND(
    *base = address, *bytes = live.at((char*)address))
CUresult cuIpcCloseMemHandle(CUdeviceptr address) UNCAPTURED(
    live.erase((char*)address), free((void*)address))

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream)
    BOUND(copy((void*)to, from, bytes, stream, from))
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream)
    BOUND(downloaded_bytes += bytes, copy(to, (void*)from, bytes, stream, to))
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream)
    BOUND(copy((void*)to, (void*)from, bytes, stream, nullptr))

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t bytes, CUstream stream) BOUND(
    enqueue(stream, [=] {
        require_device_memory((void*)to, bytes);
        memset((void*)to, byte, bytes);
    }))

CUresult cuStreamCreate(CUstream* stream, unsigned) BOUND(*stream = new CUstream_st)
CUresult cuEventCreate(CUevent* event, unsigned) BOUND(*event = new CUevent_st)
CUresult cuEventDestroy(CUevent event) BOUND(delete event)
CUresult cuEventRecord(CUevent event, CUstream stream) UNCAPTURED(
    *event = {stream->queue, stream->queue->finished + stream->queue->pending.size()})
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) UNCAPTURED(
    enqueue(stream, [marker = *event] { marker.force(); }))

CUresult cuStreamDestroy(CUstream stream) BOUND(
    CUevent_st end;
    cuEventRecord(&end, stream), end.force();
    delete stream)

// A glance at an event finds it pending. Only a host that does nothing else makes the work run.
CUresult cuEventQuery(CUevent event) {
    const std::lock_guard lock(driver);
    require(!is_capturing, "a call is illegal in a capture");
    if (event->has_passed()) return CUDA_SUCCESS;
    if (++polls < 3) return CUDA_ERROR_NOT_READY;
    polls = 0;
    const size_t before = graph_launches;
    event->force();
    stalls += queued_graphs == 0 && graph_launches > before;
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) BOUND(
    require(*static_cast<const unsigned*>(image) == 0xba55ed50, "a module is not our fat binary");
    *module = token<CUmodule>())
CUresult cuModuleUnload(CUmodule) { return cuCtxSynchronize(); }
CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule, const char* name) BOUND(
    *kernel = &kernels().at(name))

// No more shared memory than sm_86 has.
CUresult cuFuncSetAttribute(CUfunction kernel, CUfunction_attribute attribute, int value) BOUND(
    require(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= 99 << 10,
            "a kernel asks for too much shared memory");
    kernel->shared_limit = value)

CUresult cuLaunchKernel(CUfunction kernel, unsigned x, unsigned y, unsigned z, unsigned threads,
                        unsigned one, unsigned also_one, unsigned shared, CUstream stream,
                        void** parameters, void**) BOUND(
    require(x * y * z > 0 && std::max(y, z) < 1 << 16 &&
                threads * one * also_one == kernel->threads && shared <= kernel->shared_limit,
            "a launch's grid, block or shared memory is not allowed");
    const char* first = static_cast<char*>(parameters[0]);
    const std::vector<char> arguments(first, first + kernel->argument_bytes);
    enqueue(stream, [=] { run_grid(*kernel, {x, y, z}, shared, arguments.data()); }))

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) UNCAPTURED(
    stream->capture = new CUgraph_st;
    is_capturing = true, captures++)
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) BOUND(
    *graph = std::exchange(stream->capture, nullptr);
    is_capturing = false, captures--)
CUresult cuGraphInstantiateWithFlags(CUgraphExec* runnable, CUgraph graph, unsigned long long)
    BOUND(*runnable = reinterpret_cast<CUgraphExec>(graph))
CUresult cuGraphExecDestroy(CUgraphExec) FREE()
CUresult cuGraphDestroy(CUgraph graph) FREE(delete graph)

CUresult cuGraphLaunch(CUgraphExec runnable, CUstream stream) UNCAPTURED(
    queued_graphs++;
    for (const Work& node : reinterpret_cast<CUgraph>(runnable)->nodes) enqueue(stream, node);
    enqueue(stream, [] { queued_graphs--, graph_launches++; }))

}  // extern "C"
