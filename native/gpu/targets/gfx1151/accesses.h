// Loads and stores. gfx1151 takes any alignment.
#pragma once

#include <machine.h>

namespace haloq::gpu {

template <class T>
DEVICE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
DEVICE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

template <class T, u32 alignment>
DEVICE T load_at(const void* from) {
  return load<T>(from);
}

template <class T, u32 alignment>
DEVICE T load_weights(const u8* from) {
  return load<T>(from);
}

}  // namespace haloq::gpu
