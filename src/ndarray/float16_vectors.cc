#include "ndarray/float16_vectors.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>

#include <array>

#include "ndarray/for_each.h"
#endif

namespace kvstore {

#ifdef __x86_64__
namespace {

// With a mask, GCC 12 does not warn of the undefined operand that its unmasked forms pass.
constexpr __mmask16 kAllLanes = 0xffff;

__attribute__((target("avx512f"))) std::int64_t WidenAvx512(const Float16* source, float* target,
                                                            std::int64_t count) {
  std::int64_t i = 0;
  for (; i + 16 <= count; i += 16) {
    const __m512 wide = _mm512_maskz_cvtph_ps(
        kAllLanes, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source + i)));
    if (_mm512_cmp_ps_mask(wide, wide, _CMP_UNORD_Q) != 0) break;
    _mm512_storeu_ps(target + i, wide);
  }
  return i;
}

__attribute__((target("avx512f"))) std::int64_t NarrowAvx512(const float* source, Float16* target,
                                                             std::int64_t count) {
  std::int64_t i = 0;
  for (; i + 16 <= count; i += 16) {
    const __m512 wide = _mm512_loadu_ps(source + i);
    if (_mm512_cmp_ps_mask(wide, wide, _CMP_UNORD_Q) != 0) break;
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(target + i),
                        _mm512_maskz_cvtps_ph(kAllLanes, wide, _MM_FROUND_TO_NEAREST_INT));
  }
  return i;
}

__attribute__((target("f16c"))) std::int64_t WidenF16c(const Float16* source, float* target,
                                                       std::int64_t count) {
  std::int64_t i = 0;
  for (; i + 8 <= count; i += 8) {
    const __m256 wide =
        _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source + i)));
    if (_mm256_movemask_ps(_mm256_cmp_ps(wide, wide, _CMP_UNORD_Q)) != 0) break;
    _mm256_storeu_ps(target + i, wide);
  }
  return i;
}

__attribute__((target("f16c"))) std::int64_t NarrowF16c(const float* source, Float16* target,
                                                        std::int64_t count) {
  std::int64_t i = 0;
  for (; i + 8 <= count; i += 8) {
    const __m256 wide = _mm256_loadu_ps(source + i);
    if (_mm256_movemask_ps(_mm256_cmp_ps(wide, wide, _CMP_UNORD_Q)) != 0) break;
    _mm_storeu_si128(reinterpret_cast<__m128i*>(target + i),
                     _mm256_cvtps_ph(wide, _MM_FROUND_TO_NEAREST_INT));
  }
  return i;
}

// Older Clangs do not know F16C by name. The test for AVX shows that the system saves its
// registers.
bool HasF16c() {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  return __builtin_cpu_supports("avx") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 &&
         (ecx & bit_F16C) != 0;
}

}  // namespace

std::span<const Float16Vectors> SupportedFloat16Vectors() {
  static constexpr std::array<Float16Vectors, 2> kSets = {
      {{WidenAvx512, NarrowAvx512}, {WidenF16c, NarrowF16c}}};
  static const bool has_f16c = HasF16c();
  if (!has_f16c) return {};
  return std::span(kSets).subspan(loops::HasAvx512() ? 0 : 1);
}
#else
std::span<const Float16Vectors> SupportedFloat16Vectors() { return {}; }
#endif

}  // namespace kvstore
