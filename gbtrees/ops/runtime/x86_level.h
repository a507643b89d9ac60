/* Which level of the x86-64 psABI this processor and its operating system run. */

#if defined(__x86_64__) || defined(_M_X64)
#define IS_X86_64

typedef union {
    struct {
        unsigned eax, ebx, ecx, edx;
    };
    int words[4];
} Leaf;

/* `cpuid` reads a leaf of the processor's features. `saved_registers` has a bit for each kind of
 * register that the operating system keeps when it switches threads. */
#ifdef _MSC_VER
#include <immintrin.h>
#include <intrin.h>

static Leaf cpuid(unsigned number) {
    Leaf leaf;
    __cpuidex(leaf.words, (int)number, 0);
    return leaf;
}

static unsigned saved_registers(void) { return (unsigned)_xgetbv(0); }
#else
#include <cpuid.h>

static Leaf cpuid(unsigned number) {
    Leaf leaf;
    __cpuid_count(number, 0, leaf.eax, leaf.ebx, leaf.ecx, leaf.edx);
    return leaf;
}

static unsigned saved_registers(void) {
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}
#endif

static int has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

static int x86_level(void) {
    /* In ecx of leaf 1: SSE 3, SSSE 3, SSE 4.1, SSE 4.2 and POPCNT. */
    const unsigned sse = 1u << 0 | 1u << 9 | 1u << 19 | 1u << 20 | 1u << 23;
    /* There too: FMA, MOVBE, OSXSAVE, AVX and F16C. Without OSXSAVE, `saved_registers` faults. */
    const unsigned avx = 1u << 12 | 1u << 22 | 1u << 27 | 1u << 28 | 1u << 29;
    /* In ebx of leaf 7: BMI 1, AVX2 and BMI 2; and the parts F, DQ, CD, BW and VL of AVX-512. */
    const unsigned avx2 = 1u << 3 | 1u << 5 | 1u << 8;
    const unsigned avx512 = 1u << 16 | 1u << 17 | 1u << 28 | 1u << 30 | 1u << 31;
    const unsigned lzcnt = 1u << 5; /* in ecx of leaf 0x80000001 */
    const unsigned ymm_registers = 0x06, zmm_registers = 0xE0;

    if (!has_all(cpuid(1).ecx, sse)) return 1;
    if (!has_all(cpuid(1).ecx, avx) || !has_all(saved_registers(), ymm_registers)) return 2;
    if (cpuid(0).eax < 7 || !has_all(cpuid(7).ebx, avx2)) return 2;
    if (!has_all(cpuid(0x80000001).ecx, lzcnt)) return 2;
    return has_all(cpuid(7).ebx, avx512) && has_all(saved_registers(), zmm_registers) ? 4 : 3;
}
#endif
