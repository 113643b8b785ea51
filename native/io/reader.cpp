#include "reader.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>

namespace haloq::io {
namespace {

// A thread with a short time slice (Linux 6.12 and later) runs as soon as it wakes. So the disk gets its next
// read even while every core computes.
void ask_for_short_slices() {
  struct {
    uint32_t size, policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t runtime_nanoseconds, deadline, period;
  } attributes{sizeof attributes, SCHED_OTHER, 0, getpriority(PRIO_PROCESS, 0), 0, 100'000, 0, 0};
  if (sched_getscheduler(0) == SCHED_OTHER) syscall(SYS_sched_setattr, 0, &attributes, 0);
}

// Small spans are taken several at a time while there are enough for all, or the threads would queue for the
// lock.
constexpr size_t kMostPieces = 16;

size_t pieces_to_take(const Request& request, size_t threads) {
  if (request.spans[request.next_span].bytes > kBlockBytes) return 1;
  return std::clamp<size_t>((request.spans.size() - request.next_span) / (2 * threads), 1, kMostPieces);
}

// Mapped, so that only the pages in use take memory.
struct PieceBuffer {
  void* data = mmap(nullptr, kPieceBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  PieceBuffer() { madvise(data, kPieceBytes, MADV_NOHUGEPAGE); }
  ~PieceBuffer() { munmap(data, kPieceBytes); }
};

Span take_piece(Request& request) {
  const Span& span = request.spans[request.next_span];
  const int64_t taken = request.taken_bytes, offset = span.offset + taken;
  const int64_t bytes = std::min(span.bytes - taken, kPieceBytes - offset % kBlockBytes);
  request.taken_bytes += bytes;
  if (request.taken_bytes == span.bytes) {
    request.taken_bytes = 0;
    ++request.next_span;
  }
  ++request.running_pieces;
  return {span.file, offset, bytes, span.target + taken};
}

}  // namespace

Reader::Reader(const std::vector<Paths>& files, int threads, bool direct, int copies) {
  if (threads < 1) throw std::invalid_argument("a reader needs a thread");
  if (copies < 1 || files.size() % copies) throw std::invalid_argument("each copy must have every file");
  file_count_ = files.size() / copies;
  for (const auto& paths : files) files_.push_back(std::make_unique<File>(paths, direct));
  try {
    while (threads--) {
      for (int copy = 0; copy < copies; ++copy) {
        threads_.emplace_back(&Reader::serve, this, copy * file_count_);
      }
    }
  } catch (...) {
    stop();
    throw;
  }
}

Reader::~Reader() { stop(); }

void Reader::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  queued_.notify_all();
  for (auto& thread : threads_) thread.join();
}

bool Reader::direct() const {
  return std::ranges::all_of(files_, [](const auto& file) { return file->direct(); });
}

void Reader::submit(Request& request, bool urgent) {
  for (const Span& span : request.spans) {
    if (span.file < 0 || span.file >= file_count_ || span.offset < 0 || span.bytes < 0)
      throw std::invalid_argument("a span names no file, or has a negative offset or size");
    const auto address = reinterpret_cast<int64_t>(request.base) + span.target;
    if (request.in_place && (address - span.offset) % kBlockBytes)
      throw std::invalid_argument("a target does not lie in its block as its offset does");
  }
  if (request.spans.empty()) return;
  {
    std::lock_guard lock(mutex_);
    (urgent ? urgent_ : ordinary_).push_back(&request);
  }
  queued_.notify_one();
}

bool Reader::wait_for_any(std::span<Request* const> requests, std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  const auto any_done = [&] { return std::ranges::any_of(requests, &Request::done); };
  return patience.count() ? finished_.wait_for(lock, patience, any_done) : any_done();
}

void Reader::cancel(Request& request) {
  std::unique_lock lock(mutex_);
  if (!request.all_taken()) withdraw(request, "The read was cancelled.");
  finished_.wait(lock, [&] { return request.done(); });
}

void Reader::withdraw(Request& request, const std::string& reason) {
  if (request.error.empty()) request.error = reason;
  request.next_span = request.spans.size();
  std::erase(urgent_, &request);
  std::erase(ordinary_, &request);
}

void Reader::serve(size_t first_file) {
  pthread_setname_np(pthread_self(), "haloq-read");
  ask_for_short_slices();
  const PieceBuffer buffer;
  std::unique_lock lock(mutex_);
  while (true) {
    queued_.wait(lock, [&] { return stopping_ || !urgent_.empty() || !ordinary_.empty(); });
    if (stopping_) return;
    auto& queue = urgent_.empty() ? ordinary_ : urgent_;
    Request& request = *queue.front();
    std::array<Span, kMostPieces> pieces;
    const size_t count = pieces_to_take(request, threads_.size());
    for (size_t i = 0; i < count; ++i) pieces[i] = take_piece(request);
    if (request.all_taken()) queue.pop_front();
    const bool more = !urgent_.empty() || !ordinary_.empty();
    lock.unlock();
    if (more) queued_.notify_one();

    int64_t read_bytes = 0;
    std::string error;
    try {
      for (const Span& piece : std::span(pieces).first(count)) {
        read_bytes +=
            read(*files_[first_file + piece.file], piece, request, static_cast<uint8_t*>(buffer.data));
      }
    } catch (const ReadError& failure) {
      error = failure.what();
    }

    lock.lock();
    request.read_bytes += read_bytes;
    request.running_pieces -= count;
    if (!error.empty()) withdraw(request, error);
    if (request.done()) finished_.notify_all();
  }
}

int64_t Reader::read(const File& file, const Span& piece, const Request& request, uint8_t* buffer) const {
  const int64_t lead = piece.offset % kBlockBytes;
  uint8_t* target = request.base + piece.target;
  if (request.in_place) return file.read_blocks(target - lead, piece.offset - lead, lead + piece.bytes);
  const int64_t read_bytes = file.read_blocks(buffer, piece.offset - lead, lead + piece.bytes);
  std::memcpy(target, buffer + lead, piece.bytes);
  return read_bytes;
}

}  // namespace haloq::io
