// NCCL's sends and receives, as files in a folder that the communicator's id names. A group runs
// when it ends, after all that its stream holds, so a transfer that has no counterpart is a fault.

#include <unistd.h>

#include <chrono>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <thread>
#include <vector>

#include "emulator.h"

namespace fs = std::filesystem;

namespace {

constexpr int UINT8 = 1;
constexpr auto PATIENCE = std::chrono::seconds(120);

struct Id {
    char folder[128];
};

struct Communicator {
    fs::path folder;
    int rank, count;
    std::map<std::pair<int, int>, size_t> transfers = {};

    fs::path next_file(int from, int to, bool is_send) {
        require(0 <= std::min(from, to) && std::max(from, to) < count, "a peer is no rank");
        const size_t number = transfers[{is_send ? to : from, is_send}]++;
        return folder / (std::to_string(from) + "-" + std::to_string(to) + "-" + std::to_string(number));
    }
};

struct Transfer {
    char* start;
    size_t bytes;
    fs::path file;
    CUstream stream;
};

thread_local bool is_grouping;
thread_local std::vector<Transfer> sends, receives;

int note(std::vector<Transfer>& list, Transfer transfer, int type) {
    require(is_grouping && type == UINT8, "a transfer is outside a group, or is not of bytes");
    return list.push_back(std::move(transfer)), 0;
}

void wait_until(const fs::path& file, bool exists) {
    const auto deadline = std::chrono::steady_clock::now() + PATIENCE;
    while (fs::exists(file) != exists) {
        require(std::chrono::steady_clock::now() < deadline, "a transfer has no counterpart");
        std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
}

void run_now(CUstream stream, std::function<void()> work) {
    CUevent done;
    enqueue(stream, std::move(work));
    cuEventCreate(&done, 0), cuEventRecord(done, stream);
    while (cuEventQuery(done) != CUDA_SUCCESS) {}
    cuEventDestroy(done);
}

}  // namespace

extern "C" {

int ncclGetUniqueId(Id* id) {
    strncpy(id->folder, (fs::temp_directory_path() / "nccl-XXXXXX").c_str(), sizeof id->folder - 1);
    return id->folder[sizeof id->folder - 1] = 0, !mkdtemp(id->folder);
}

int ncclCommInitRank(Communicator** made, int count, Id id, int rank) {
    return *made = new Communicator{id.folder, rank, count}, 0;
}

int ncclCommAbort(Communicator* own) {
    std::error_code ignored;
    if (own->rank == 0) fs::remove_all(own->folder, ignored);
    return delete own, 0;
}

int ncclGroupStart() { return is_grouping = true, 0; }

int ncclSend(char* start, size_t bytes, int type, int peer, Communicator* own, CUstream stream) {
    return note(sends, {start, bytes, own->next_file(own->rank, peer, true), stream}, type);
}

int ncclRecv(char* start, size_t bytes, int type, int peer, Communicator* own, CUstream stream) {
    return note(receives, {start, bytes, own->next_file(peer, own->rank, false), stream}, type);
}

int ncclGroupEnd() {
    for (const Transfer& own : sends) {
        run_now(own.stream, [&] {
            const fs::path draft = own.file.string() + ".draft";
            require_device_memory(own.start, own.bytes);
            std::ofstream(draft, std::ios::binary).write(own.start, own.bytes);
            fs::rename(draft, own.file);
        });
    }
    for (const Transfer& own : receives) {
        wait_until(own.file, true);
        require(fs::file_size(own.file) == own.bytes, "a send and its receive differ in size");
        run_now(own.stream, [&] {
            require_device_memory(own.start, own.bytes);
            std::ifstream(own.file, std::ios::binary).read(own.start, own.bytes);
        });
        fs::remove(own.file);
    }
    for (const Transfer& own : sends) wait_until(own.file, false);
    sends.clear(), receives.clear();
    return is_grouping = false, 0;
}

}  // extern "C"
