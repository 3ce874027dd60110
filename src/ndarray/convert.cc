#include "ndarray/convert.h"

#include "device/copy.h"
#include "ndarray/conversion.h"
#include "ndarray/float16_vectors.h"
#include "ndarray/for_each.h"

namespace kvstore {
namespace {

// Returns how many leading elements it has converted with instructions made for that.
template <typename To, typename From>
std::int64_t ConvertNatively(const From* source, To* target, std::int64_t count) {
  const std::span<const Float16Vectors> sets = SupportedFloat16Vectors();
  if (sets.empty()) return 0;
  if constexpr (std::is_same_v<From, Float16> && std::is_same_v<To, float>) {
    return sets.front().widen(source, target, count);
  } else if constexpr (std::is_same_v<From, float> && std::is_same_v<To, Float16>) {
    return sets.front().narrow(source, target, count);
  } else {
    return 0;
  }
}

}  // namespace

void Convert(DType from, const std::byte* source, DType to, std::byte* target, std::int64_t count,
             const Stream& stream) {
  VisitDType(from, [&]<typename From>(std::type_identity<From>) {
    VisitDType(to, [&]<typename To>(std::type_identity<To>) {
      if constexpr (std::is_same_v<From, To>) {
        CopyWithin(stream, target, source, count * sizeof(To));
      } else {
        const auto* in = reinterpret_cast<const From*>(source);
        auto* out = reinterpret_cast<To*>(target);
        const std::int64_t done = stream.on_gpu() ? 0 : ConvertNatively(in, out, count);
        ForEach(stream, count - done, Conversion<To, From>{out + done, in + done});
      }
    });
  });
}

}  // namespace kvstore
