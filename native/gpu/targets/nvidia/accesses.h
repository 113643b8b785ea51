// Loads and stores. NVIDIA's GPUs fault unless an access is aligned to its own size.
#pragma once

#include <machine.h>

namespace haloq::gpu {

template <class T>
constexpr u32 kBestAlignment = sizeof(T) < 16 ? sizeof(T) : 16;

DEVICE u32 low_bits(const void* address) { return reinterpret_cast<u64>(address); }

// What is longer than a word must lie in global memory. It need only be aligned as a word, and is quicker if
// it is aligned better.
template <class T>
DEVICE T load(const void* from) {
  if constexpr (sizeof(T) <= 4) {
    return load_aligned<T, sizeof(T)>(from);
  } else {
    if (low_bits(from) % kBestAlignment<T>) return load_aligned<T, 4>(from);
    u32 parts[sizeof(T) / kBestAlignment<T>][kBestAlignment<T> / 4];
    UNROLL for (u32 i = 0; i < sizeof(T) / kBestAlignment<T>; ++i)
        load_whole(parts[i], static_cast<const u8*>(from) + 16 * i);
    return __builtin_bit_cast(T, parts);
  }
}

template <class T>
DEVICE void store(void* to, T value) {
  if constexpr (sizeof(T) <= 4) {
    store_aligned<sizeof(T)>(to, value);
  } else {
    if (low_bits(to) % kBestAlignment<T>) return store_aligned<4>(to, value);
    u32 parts[sizeof(T) / kBestAlignment<T>][kBestAlignment<T> / 4];
    __builtin_memcpy(parts, &value, sizeof value);
    UNROLL for (u32 i = 0; i < sizeof(T) / kBestAlignment<T>; ++i)
        store_whole(static_cast<u8*>(to) + 16 * i, parts[i]);
  }
}

// With a promise, which spares the test.
template <class T, u32 alignment>
DEVICE T load_at(const void* from) {
  if constexpr (alignment < sizeof(T)) return load<T>(from);
  u32 words[sizeof(T) / 4];
  load_whole(words, from);
  return __builtin_bit_cast(T, words);
}

// From a product's copy in shared memory, where it may read a word too far.
template <class T, u32 alignment>
DEVICE T load_weights(const u8* from) {
  if constexpr (alignment >= 4 || alignment >= sizeof(T)) {
    return load_aligned<T, (alignment < kBestAlignment<T> ? alignment : kBestAlignment<T>)>(from);
  } else {
    const u32 early = shared_address(from) % 4;
    u32 words[sizeof(T) / 4 + 1];
    UNROLL for (u32 i = 0; i <= sizeof(T) / 4; ++i) words[i] = load_aligned<u32, 4>(from - early + 4 * i);
    UNROLL for (u32 i = 0; i < sizeof(T) / 4; ++i) words[i] = shift_in(words[i + 1], words[i], 8 * early);
    T value;
    __builtin_memcpy(&value, words, sizeof value);
    return value;
  }
}

}  // namespace haloq::gpu
