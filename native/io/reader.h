// Threads that read spans of files into memory. Plain pread works everywhere; containers often forbid
// io_uring.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "file.h"

namespace haloq::io {

// What one thread reads at a time, and the size of its own buffer.
constexpr int64_t kPieceBytes = 1 << 20;

struct Span {
  int64_t file;  // an index into the reader's files
  int64_t offset;
  int64_t bytes;
  int64_t target;  // counted from the request's base address
};

struct Request {
  std::vector<Span> spans;
  uint8_t* base = nullptr;
  // The disk writes the targets itself, and with them the rest of their blocks. Each target must lie in its
  // block as its offset does. Otherwise exactly the spans' bytes are written, through a thread's buffer.
  bool in_place = false;

  // The reader's lock guards the rest.
  size_t next_span = 0;
  int64_t taken_bytes = 0;  // of that span
  int running_pieces = 0;
  int64_t read_bytes = 0;
  std::string error;

  bool all_taken() const { return next_span == spans.size(); }
  bool done() const { return all_taken() && running_pieces == 0; }
};

class Reader {
 public:
  // With several copies, the files are listed once for each disk, which gets so many threads of its own. All
  // threads take from one queue, so each disk does as much as its speed allows.
  Reader(const std::vector<Paths>& files, int threads, bool direct, int copies);
  ~Reader();  // every request must be done or cancelled

  bool direct() const;

  // Requests are served in order, the urgent ones first. One must stay where it is until it is done.
  void submit(Request& request, bool urgent);
  // Whether one of them is done, after waiting at most `patience`.
  bool wait_for_any(std::span<Request* const> requests, std::chrono::milliseconds patience);
  // Returns once nothing more will be written.
  void cancel(Request& request);

 private:
  void serve(size_t first_file);
  void stop();
  void withdraw(Request& request, const std::string& reason);
  int64_t read(const File& file, const Span& piece, const Request& request, uint8_t* buffer) const;

  std::vector<std::unique_ptr<File>> files_;
  int64_t file_count_;  // of one copy
  std::mutex mutex_;
  std::condition_variable queued_, finished_;
  std::deque<Request*> urgent_, ordinary_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace haloq::io
