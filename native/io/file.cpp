#include "file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

namespace haloq::io {
namespace {

// Attempts in a row that may bring nothing new.
constexpr int kMostFruitlessReads = 8;

std::string last_error() { return std::generic_category().message(errno); }

// Some file systems accept O_DIRECT when a file is opened, and refuse it only when it is read.
int open_direct(const std::string& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_DIRECT);
  alignas(kBlockBytes) uint8_t block[kBlockBytes];
  if (descriptor >= 0 && pread(descriptor, block, kBlockBytes, 0) < 0 && errno == EINVAL) {
    close(descriptor);
    return -1;
  }
  return descriptor;
}

}  // namespace

File::File(const Paths& paths, bool direct) {
  if (paths.empty()) throw std::invalid_argument("a file needs a path");
  direct_ = direct && open_pieces(paths, true);
  if (!direct_) open_pieces(paths, false);
}

File::~File() { close_pieces(); }

bool File::open_pieces(const Paths& paths, bool direct) {
  int64_t start = 0;
  for (const std::string& path : paths) {
    const int descriptor = !direct               ? open(path.c_str(), O_RDONLY | O_CLOEXEC)
                           : start % kBlockBytes ? -1
                                                 : open_direct(path);
    if (descriptor < 0) {
      const std::string reason = last_error();
      close_pieces();
      if (direct) return false;
      throw ReadError("Cannot open " + path + ": " + reason + ".");
    }
    if (!direct)
      posix_fadvise(descriptor, 0, 0, POSIX_FADV_RANDOM);  // or the kernel would cache more than we drop
    pieces_.push_back({path, descriptor, start});
    start += lseek(descriptor, 0, SEEK_END);
  }
  return true;
}

void File::close_pieces() {
  for (const Piece& piece : pieces_) close(piece.descriptor);
  pieces_.clear();
}

size_t File::piece_at(int64_t offset) const {
  size_t index = pieces_.size() - 1;
  while (pieces_[index].start > offset) --index;
  return index;
}

int64_t File::read_blocks(uint8_t* to, int64_t offset, int64_t bytes) const {
  const int64_t whole = round_up(bytes);
  int64_t filled = 0, transferred = 0;
  for (int fruitless = 0; filled < bytes;) {
    // A short read may end inside a block, and one always ends with its piece.
    const int64_t start = direct_ ? round_down(filled) : filled;
    const Piece& piece = pieces_[piece_at(offset + start)];
    const ssize_t count = pread(piece.descriptor, to + start, whole - start, offset + start - piece.start);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0 && errno != EAGAIN) fail(offset + start, last_error());
    if (count > 0) transferred += count;
    if (count > filled - start) {
      filled = start + count;
      fruitless = 0;
    } else if (++fruitless == kMostFruitlessReads) {
      fail(offset + filled, count < 0 ? last_error() : "the file ends there");
    }
  }
  for (size_t i = piece_at(offset); !direct_ && i <= piece_at(offset + whole); ++i) {
    const int64_t start = offset - pieces_[i].start;
    posix_fadvise(pieces_[i].descriptor, std::max<int64_t>(start, 0), whole, POSIX_FADV_DONTNEED);
  }
  return transferred;
}

void File::fail(int64_t offset, const std::string& reason) const {
  const Piece& piece = pieces_[piece_at(offset)];
  throw ReadError("Cannot read " + piece.path + " at byte " + std::to_string(offset - piece.start) + ": " +
                  reason + ". Check the file and its disk.");
}

}  // namespace haloq::io
