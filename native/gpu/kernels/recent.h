// Finding a sequence's last few rows.
#pragma once

#include "common.h"

namespace haloq::gpu {

DEVICE const float* ring_row(const Pages& ring, i32 sequence, u32 position) {
  return reinterpret_cast<const float*>(page_of(ring, sequence, 0)) +
         position % u32(ring.page_entries) * u32(ring.width);
}

// The row of `x`, or of its ring, that is `back` positions before this one.
DEVICE const float* row_before(const View& x, const Pages& earlier, u32 row, u32 position, u32 back) {
  const i32 sequence = *earlier.owners.row<i32>(row);
  return row >= *earlier.starts.row<u32>(sequence) + back ? x.row(row - back)
                                                          : ring_row(earlier, sequence, position - back);
}

}  // namespace haloq::gpu
