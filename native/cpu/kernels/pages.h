// Finding a sequence's rows and entries.
#pragma once

#include "cpu/kernels/simd.h"
#include "operations.h"

namespace haloq::cpu::HALOQ_ISA {

INLINE i32 int_at(const View& ints, i64 row) { return *ints.row<i32>(row); }

// The pages of the sequence that a row belongs to.
class SequencePages {
 public:
  SequencePages(const Pages& pages, i64 row)
      : addresses_(pages.table.row<u8*>(int_at(pages.owners, row))),
        offset_(pages.offset),
        page_entries_(pages.page_entries),
        entry_bytes_(row_bytes(pages.type, pages.width)) {}

  u8* page(i64 index) const { return addresses_[index] + offset_; }
  u8* entry(u32 index) const { return page(index / page_entries_) + index % page_entries_ * entry_bytes_; }

 private:
  u8* const* addresses_;
  i64 offset_;
  u32 page_entries_;
  i64 entry_bytes_;
};

// The row of `x`, or of its ring, that is `back` positions before this one.
INLINE const float* row_before(const View& x, const Pages& earlier, i64 row, i64 position, i64 back) {
  if (row - back >= int_at(earlier.starts, int_at(earlier.owners, row))) return x.row(row - back);
  return reinterpret_cast<const float*>(
      SequencePages(earlier, row).entry((position - back) % earlier.page_entries));
}

// Calls work(first row, rows) for each sequence's part of the rows from `first` to `end`.
template <class Work>
INLINE void for_sequences(const Pages& pages, i64 first, i64 end, const Work& work) {
  while (first < end) {
    const i64 stop = lesser<i64>(end, int_at(pages.starts, int_at(pages.owners, first) + 1));
    work(first, stop - first);
    first = stop;
  }
}

}  // namespace haloq::cpu::HALOQ_ISA
