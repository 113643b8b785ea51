// What a launch touches, from which the host tells whether two may share a launch or run side by side.
#pragma once

#include <algorithm>
#include <vector>

#include "operations.h"

namespace haloq::gpu {

struct Access {
  View view;
  bool writes = false;
  bool by_row = true;  // otherwise any workgroup may touch all of it
  bool early = false;  // it is read before the kernel has waited for the last one
};

// None at all means that they are not known.
using Accesses = std::vector<Access>;

inline Access written(const View& view) { return {view, true}; }
inline Access read_early(const View& view) { return {view, false, false, true}; }

// Only the GPU knows where a sequence's pages are, so one byte stands for them all.
inline Access any_pages(bool writes) {
  static u8 token;
  return {View{&token, 1, 1, 1, Type::U8}, writes, false};
}

inline const u8* end_of_row(const View& view, i64 row) {
  return view.row<u8>(row) + row_bytes(view.type, view.width);
}

// Whether they may meet, one of them writing.
inline bool collide(const Access& first, const Access& second) {
  const View &a = first.view, &b = second.view;
  if (!a || !b || !(first.writes || second.writes)) return false;
  return end_of_row(a, a.rows - 1) > b.data && end_of_row(b, b.rows - 1) > a.data;
}

inline bool collide(const Access& one, const Accesses& others) {
  return others.empty() ||
         std::ranges::any_of(others, [&](const Access& other) { return collide(one, other); });
}

inline bool collide(const Accesses& some, const Accesses& others) {
  return some.empty() || std::ranges::any_of(some, [&](const Access& one) { return collide(one, others); });
}

}  // namespace haloq::gpu
