// Fast products. Weights are unpacked to F16, once for all the tokens of a workgroup. Each output is one
// chain of matrix instructions along its row, whatever the tile: so its bits ignore the batch.
#include <product_loop.h>

namespace haloq::gpu {

template <Type type, Tokens size>
static DEVICE void product(const Product& op) {
  constexpr ProductShape kShape = product_shape(kTarget, type, size);
  ProductLoop<type, kShape>(op).run();
}

#define DEFINE_PRODUCT(size_name, size, name, type) \
  EARLY_KERNEL(matmul_##size_name##_##name) { product<type, Tokens::size>(op); }
#define DEFINE_PRODUCTS(name, type) HALOQ_PRODUCT_SIZES(DEFINE_PRODUCT, name, type)
HALOQ_UNPACKERS(DEFINE_PRODUCTS)

}  // namespace haloq::gpu
