// What this CPU can run. It asks the CPU itself: under Zig, __builtin_cpu_supports finds nothing.
#pragma once

#include <string>
#include <vector>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace fusedloss {

// Slowest first.
inline std::vector<std::string> supported_isas() {
#ifdef __x86_64__
  const auto has = [](unsigned found, unsigned wanted) { return (found & wanted) == wanted; };
  unsigned basic = 0, extended = 0, unused;
  __get_cpuid(1, &unused, &unused, &basic, &unused);
  __get_cpuid_count(7, 0, &unused, &extended, &unused, &unused);
  if (!has(basic, bit_OSXSAVE | bit_FMA | bit_F16C) || !has(extended, bit_AVX2))
    return {"baseline"};

  // The registers that the operating system saves between threads.
  constexpr unsigned kUpTo256Bits = 0x06, kUpTo512Bits = 0xe6;
  unsigned saved;
  asm volatile("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
  if (!has(saved, kUpTo256Bits)) return {"baseline"};
  const unsigned avx512 = bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL;
  if (!has(extended, avx512) || !has(saved, kUpTo512Bits)) return {"baseline", "avx2"};
  return {"baseline", "avx2", "avx512"};
#else
  return {"neon"};
#endif
}

}  // namespace fusedloss
