/* The widest vectors of the CPU that this build is for. */
#pragma once

#include <stddef.h>

#if defined(__AVX512F__)
enum { LANES = 16, REGISTERS = 32 };
#elif defined(__AVX2__)
enum { LANES = 8, REGISTERS = 16 };
#elif defined(__aarch64__)
enum { LANES = 4, REGISTERS = 32 };
#else
enum { LANES = 4, REGISTERS = 16 };
#endif

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")
#define EACH_BLOCK _Pragma("omp parallel for num_threads(s.threads) schedule(static)")
#define FOR(i, n) for (ptrdiff_t i = 0; i < (n); i++)

/* The first or the second half of a[0], b[0], a[1], b[1] and so on. */
INLINE floats interleaved(floats a, floats b, int half) {
#ifdef __clang__ /* it has no __builtin_shuffle, and finds the instruction itself */
    floats out = a;
    UNROLL FOR(i, LANES) out[i] = (i % 2 ? b : a)[half * LANES / 2 + i / 2];
    return out;
#else
    ints picks = {0};
    UNROLL FOR(i, LANES) picks[i] = i % 2 * LANES + half * LANES / 2 + i / 2;
    return __builtin_shuffle(a, b, picks);
#endif
}
