// A file that is read in whole blocks, without filling the page cache.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

namespace haloq::io {

// Direct reads need their offset, length and address to be multiples of this.
constexpr int64_t kBlockBytes = 4096;

constexpr int64_t round_down(int64_t bytes) { return bytes / kBlockBytes * kBlockBytes; }
constexpr int64_t round_up(int64_t bytes) { return round_down(bytes + kBlockBytes - 1); }

struct ReadError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A file may lie on disk in pieces, which follow each other.
using Paths = std::vector<std::string>;

class File {
 public:
  // Reads through the page cache, and drops the pages again, if `direct` is false, the file system refuses,
  // or a piece starts inside a block.
  File(const Paths& paths, bool direct);
  ~File();
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  bool direct() const { return direct_; }

  // Reads the blocks from `offset`, which starts one, that hold `bytes` bytes. Returns how much was read.
  int64_t read_blocks(uint8_t* to, int64_t offset, int64_t bytes) const;

 private:
  struct Piece {
    std::string path;
    int descriptor;
    int64_t start;
  };

  bool open_pieces(const Paths& paths, bool direct);
  void close_pieces();
  size_t piece_at(int64_t offset) const;
  [[noreturn]] void fail(int64_t offset, const std::string& reason) const;

  std::vector<Piece> pieces_;
  bool direct_ = false;
};

}  // namespace haloq::io
