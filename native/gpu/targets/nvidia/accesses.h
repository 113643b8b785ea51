// Loads and stores. NVIDIA's GPUs fault unless an access is aligned to its own size.
#pragma once

#include <machine.h>

namespace haloq::gpu {

template <class T>
constexpr u32 kBestAlignment = sizeof(T) < 16 ? sizeof(T) : 16;

DEVICE u32 low_bits(const void* address) { return reinterpret_cast<u64>(address); }

// What is longer than a word need only be aligned as a word, and is quicker if it is aligned better.
template <class T>
DEVICE T load(const void* from) {
  if constexpr (sizeof(T) > 4) {
    if (low_bits(from) % kBestAlignment<T>) return load_aligned<T, 4>(from);
  }
  return load_aligned<T, kBestAlignment<T>>(from);
}

template <class T>
DEVICE void store(void* to, T value) {
  if constexpr (sizeof(T) > 4) {
    if (low_bits(to) % kBestAlignment<T>) return store_aligned<4>(to, value);
  }
  store_aligned<kBestAlignment<T>>(to, value);
}

// From a product's copy in shared memory, where it may read a word too far.
template <class T, u32 alignment>
DEVICE T load_weights(const u8* from) {
  if constexpr (alignment >= 4 || alignment >= sizeof(T)) {
    return load_aligned<T, (alignment < kBestAlignment<T> ? alignment : kBestAlignment<T>)>(from);
  } else {
    const u32 early = low_bits(from) % 4;
    u32 words[sizeof(T) / 4 + 1];
    UNROLL for (u32 i = 0; i <= sizeof(T) / 4; ++i) words[i] = load_aligned<u32, 4>(from - early + 4 * i);
    UNROLL for (u32 i = 0; i < sizeof(T) / 4; ++i) words[i] = shift_in(words[i + 1], words[i], 8 * early);
    T value;
    __builtin_memcpy(&value, words, sizeof value);
    return value;
  }
}

}  // namespace haloq::gpu
