#include "kvstore/ops.h"
#include "ndarray/arithmetic.h"
#include "ndarray/checks.h"
#include "ndarray/convert.h"
#include "ndarray/for_each.h"

namespace kvstore {
namespace {

template <typename Op, typename T>
struct Unary {
  T* out;
  const T* in;

  KV_HOST_DEVICE void operator()(std::int64_t i) const { out[i] = Op::Of(in[i]); }
};

template <typename Op>
NDArray Apply(const char* name, const NDArray& a) {
  if constexpr (!requires { Op::Of(0); }) RequireFloats(name, a);
  const NDArray in = Widened(a);
  NDArray out = NDArray::Empty(in.shape(), in.dtype());
  VisitComputeType(in.dtype(), [&]<typename T>(std::type_identity<T>) {
    if constexpr (requires { Op::Of(T{}); }) {
      ForEach(out.size(), Unary<Op, T>{out.Write<T>().data(), in.Read<T>().data()});
    }
  });
  return As(a.dtype(), out);
}

}  // namespace

NDArray operator-(const NDArray& a) { return Apply<arithmetic::Negate>("operator-", a); }
NDArray Abs(const NDArray& a) { return Apply<arithmetic::Abs>("Abs", a); }
NDArray Sqrt(const NDArray& a) { return Apply<arithmetic::Sqrt>("Sqrt", a); }
NDArray Exp(const NDArray& a) { return Apply<arithmetic::Exp>("Exp", a); }
NDArray Log(const NDArray& a) { return Apply<arithmetic::Log>("Log", a); }

}  // namespace kvstore
