// Copies between the host and the GPU, through a ring that the runtime has pinned. Copying from any other
// memory would block, and has hung on file mappings.
#pragma once

#include <algorithm>
#include <cstring>
#include <future>

#include "gpu/device.h"

namespace haloq::gpu {

class StagingRing {
 public:
  static constexpr i64 kParts = 4, kPartBytes = 8 << 20, kAsideBytes = 64 << 10;
  static constexpr i64 kBytes = kParts * kPartBytes + kAsideBytes;

  explicit StagingRing(Device& device) : device_(device), ring_(device.allocate_staging(kBytes)) {}

  void upload(u8* to, const u8* from, i64 bytes) {
    for (i64 done = 0; done < bytes; done += kPartBytes) {
      const i64 size = std::min(bytes - done, kPartBytes);
      u8* room = take(size);
      copy_in_shares(room, from + done, size);
      device_.copy(to + done, room, size, kHostToDevice);
    }
  }

  void download(u8* to, const u8* from, i64 bytes) {
    for (i64 done = 0; done < bytes; done += kPartBytes) {
      const i64 size = std::min(bytes - done, kPartBytes);
      u8* room = take(size);
      device_.copy(room, from + done, size, kDeviceToHost);
      device_.wait(device_.fence());
      std::memcpy(to + done, room, size);
    }
  }

  // Waits only for the work that was queued before `work` ran. That may go round the ring, so the copy has a
  // place aside.
  template <class Work>
  void download_during(u8* to, const u8* from, i64 bytes, Work work) {
    if (bytes > kAsideBytes) throw std::invalid_argument("too much to download during other work");
    u8* room = ring_->host + kParts * kPartBytes;
    device_.copy(room, from, bytes, kDeviceToHost);
    const i64 copied = device_.fence();
    work();
    device_.wait(copied);
    std::memcpy(to, room, bytes);
  }

 private:
  // One core copies more slowly than a good SSD reads.
  static void copy_in_shares(u8* to, const u8* from, i64 bytes) {
    constexpr i64 kShareBytes = 2 << 20;
    std::vector<std::future<void>> others;
    for (i64 done = kShareBytes; done < bytes; done += kShareBytes) {
      others.push_back(
          std::async([=] { std::memcpy(to + done, from + done, std::min(bytes - done, kShareBytes)); }));
    }
    std::memcpy(to, from, std::min(bytes, kShareBytes));
    for (std::future<void>& other : others) other.get();
  }

  u8* take(i64 bytes) {
    if (used_ + bytes > kPartBytes) {
      last_use_[part_] = device_.fence();
      part_ = (part_ + 1) % kParts;
      device_.wait(last_use_[part_]);
      used_ = 0;
    }
    u8* room = ring_->host + part_ * kPartBytes + used_;
    used_ += (bytes + 255) / 256 * 256;
    return room;
  }

  Device& device_;
  const std::shared_ptr<Buffer> ring_;
  i64 last_use_[kParts] = {};
  i64 part_ = 0;
  i64 used_ = 0;
};

}  // namespace haloq::gpu
