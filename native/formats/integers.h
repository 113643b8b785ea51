// Short names for integers. Nothing in this folder includes a library's header, so GPU kernels can use it.
#pragma once

namespace haloq {

using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

}  // namespace haloq
