// What every generated kernel uses. It follows the definitions of THREADS, DEPENDENT_LAUNCH and the index types.

typedef long long i64;
typedef unsigned long long u64;
struct f16 { unsigned short bits; };
struct bf16 { unsigned short bits; };

// The elements of one vectorised load or store, also called a pack. They are set in order.
template <class T, int N, bool PAIRED = sizeof(T) == 2 && N != 1>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vectorised {
    T elements[N];
    __device__ T operator[](int e) const { return elements[e]; }
    __device__ void set(int e, T x) { elements[e] = x; }
};

// Half floats stay two to a register until they are used, so nothing has to wait for their load.
template <class T, int N> struct alignas(2 * N) Vectorised<T, N, true> {
    unsigned pairs[N / 2];
    __device__ T operator[](int e) const { return {(unsigned short)(pairs[e / 2] >> e % 2 * 16)}; }
    __device__ void set(int e, T x) { pairs[e / 2] = e % 2 ? pairs[e / 2] | (unsigned)x.bits << 16 : x.bits; }
};

template <int N, class T> __device__ Vectorised<T, N> load(const T* from) {
    Vectorised<T, N> pack;
    if constexpr (sizeof(pack) == 16) *(uint4*)&pack = *(const uint4*)from;
    else pack = *(const Vectorised<T, N>*)from;
    return pack;
}

// Loads constants that are read once, and so should not push anything out of the L1 cache. It is no
// `.nc` load, which the assembler would move behind the wait for earlier kernels.
template <int N, class T> __device__ Vectorised<T, N> stream(const T* from) {
    if constexpr (sizeof(Vectorised<T, N>) != 16) {
        return load<N>(from);
    } else {
        Vectorised<T, N> pack;
        uint4& words = *(uint4*)&pack;
        asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                     : "l"(from));
        return pack;
    }
}

// Whether a load gives the quantised weights of `packed.cuh`.
template <class Loaded> constexpr bool IS_PACKED = false;

template <int N, class T> __device__ Vectorised<T, N> load_strided(const T* from, ix stride) {
    Vectorised<T, N> pack;
#pragma unroll
    for (int e = 0; e < N; e++) pack.set(e, from[e * stride]);
    return pack;
}

template <int N, class T> __device__ void store(T* to, Vectorised<T, N> pack) {
    if constexpr (sizeof(pack) == 16) *(uint4*)to = *(const uint4*)&pack;
    else *(Vectorised<T, N>*)to = pack;
}

// Half floats are held in registers as `float`s.
template <class T> __device__ T widen(T x) { return x; }
__device__ inline float widen(bf16 x) { return __uint_as_float((unsigned)x.bits << 16); }
__device__ inline float widen(f16 x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}

template <class T, class Wide> __device__ T narrow(Wide x) { return x; }
template <> __device__ inline bf16 narrow<bf16>(float x) {
    bf16 half;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(half.bits) : "f"(x));
#else
    const unsigned bits = __float_as_uint(x);
    half.bits = x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
    return half;
}
template <> __device__ inline f16 narrow<f16>(float x) {
    f16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(x));
    return half;
}

template <class T> constexpr bool IS_F16 = false;
template <> constexpr bool IS_F16<f16> = true;

// Two neighbouring half floats. This needs compute capability 8.0.
template <class T> __device__ __forceinline__ unsigned pair_of(float first, float second) {
    unsigned pair;
    if constexpr (IS_F16<T>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

template <class T, class Wide, int N> __device__ Vectorised<T, N> narrow_all(const Wide (&wide)[N]) {
    Vectorised<T, N> pack;
#pragma unroll
    for (int e = 0; e < N; e++) {
#if __CUDA_ARCH__ >= 800
        if constexpr (sizeof(T) == 2 && N != 1) {
            if (e % 2) pack.pairs[e / 2] = pair_of<T>(wide[e - 1], wide[e]);
            continue;
        }
#endif
        pack.set(e, narrow<T>(wide[e]));
    }
    return pack;
}

template <class T> __device__ float rounded(float x) { return widen(narrow<T>(x)); }
#if __CUDA_ARCH__ >= 800
// Converting a pair is quicker than converting one, and beside a zero the result needs no widening.
template <> __device__ inline float rounded<bf16>(float x) { return __uint_as_float(pair_of<bf16>(0, x)); }
#endif

// The numbers in a word of quantised weights, as `code.rs` has them.
enum class Code { U4, E2M1, E4M3 };
template <Code CODE> __device__ float unpack(unsigned word, unsigned at) {
    const unsigned bits = word >> (CODE == Code::E4M3 ? at * 8 : at / 2 * 4 + at % 2 * 16);
    if constexpr (CODE == Code::U4) return __uint_as_float(0x4b000000 | bits & 15) - 0x1p23f;
    if constexpr (CODE == Code::E2M1) return __uint_as_float((bits & 8) << 28 | (bits & 7) << 22) * 0x1p126f;
    return __uint_as_float((bits & 128) << 24 | (bits & 127) << 20) * 0x1p120f;
}

// Rounds to odd, so that rounding again to a half float gives what one rounding would.
__device__ inline float sticky(double x) {
    const float low = __double2float_rz(x);
    return low == x ? low : __uint_as_float(__float_as_uint(low) | 1);
}

template <class To, class From> __device__ To saturate(From x) { return x == x ? (To)x : 0; }

// Integers wrap, and a product of floats is rounded before anything is added to it.
template <class T> __device__ T add(T a, T b) { return a + b; }
template <class T> __device__ T sub(T a, T b) { return a - b; }
__device__ inline int add(int a, int b) { return (unsigned)a + b; }
__device__ inline int sub(int a, int b) { return (unsigned)a - b; }
__device__ inline int mul(int a, int b) { return (unsigned)a * b; }
__device__ inline i64 add(i64 a, i64 b) { return (u64)a + b; }
__device__ inline i64 sub(i64 a, i64 b) { return (u64)a - b; }
__device__ inline i64 mul(i64 a, i64 b) { return (u64)a * b; }
__device__ inline bool mul(bool a, bool b) { return a && b; }
__device__ inline float mul(float a, float b) { return __fmul_rn(a, b); }
__device__ inline double mul(double a, double b) { return __dmul_rn(a, b); }
template <class T> __device__ T mul_add(T a, T b, T sum) { return add(mul(a, b), sum); }
__device__ inline float mul_add(float a, float b, float sum) { return fmaf(a, b, sum); }
__device__ inline double mul_add(double a, double b, double sum) { return fma(a, b, sum); }
template <class T> __device__ T greater(T a, T b) { return a != a || a > b ? a : b; }
template <class T> __device__ T lesser(T a, T b) { return a != a || a < b ? a : b; }
#if __CUDA_ARCH__ >= 800
__device__ inline float greater(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
#endif

// Good to some millionths. Results below the least normal number become 0.
__device__ __forceinline__ float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
    return x;
}
__device__ inline float quick_exp(float x) { return power_of_two(x * 1.44269504f); }
__device__ inline float quick_quotient(float a, float b) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(b));
    return mul(a, b);
}

template <class T> __device__ T floor_div(T a, T b) {
    if (b == 0 || b == -1) return mul(a, b);
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

// Sizes and addresses.
__device__ inline ix least(ix a, ix b) { return a < b ? a : b; }
__device__ inline ix most(ix a, ix b) { return a > b ? a : b; }
__device__ inline ix quotient(ix a, ix b) { return b > 0 ? a / b - (a % b < 0) : 0; }
__device__ inline ix modulo(ix a, ix b) { return b > 0 ? a % b + (a % b < 0 ? b : 0) : 0; }
__device__ inline ix pieces(ix count, ix size) { return (count + size - 1) / size; }

template <class T> struct Matrix {
    T* start;
    ix row_step, column_step;
    __device__ T* at(ix row, int column = 0) const { return start + row * row_step + column * column_step; }
};

struct Span { ix start, end; };

// The nearest value of the index type. It compares with any index as `x` does.
__device__ inline ix as_index(i64 x) { return x == (ix)x ? (ix)x : x < 0 ? -0x7fffffff : 0x7fffffff; }

// A thread's lookups. It reports their first fault as it ends, so that no load has to wait for a check.
struct Lookups {
    volatile int* status;
    int first_fault = 0;
    i64 bad_index = 0;

    __device__ ~Lookups() {
        // One store writes both, so that they belong together whichever thread comes last.
        if (first_fault != 0 && *status == 0)
            asm volatile("st.volatile.v2.u64 [%0], {%1, %2};" ::"l"(status), "l"((i64)first_fault), "l"(bad_index) : "memory");
    }

    // Where `index` lies in the local `len` elements from `start`, or -1. Outside `total`, it is a fault.
    __device__ ix locate(i64 index, ix start, ix len, ix total, int fault) {
        const bool is_bad = index < 0 || index >= total;
        const bool is_first = is_bad && first_fault == 0;
        first_fault = is_first ? fault + 1 : first_fault, bad_index = is_first ? index : bad_index;
        return !is_bad && index >= start && index - start < len ? index - start : -1;
    }
};

// Programmatic dependent launch: a kernel lets the next one start before it has ended. That one makes the early reads
// that the selection pass allows, and then waits for all kernels before it.
__device__ inline void trigger_dependent_launch() {
    if constexpr (DEPENDENT_LAUNCH) asm volatile("griddepcontrol.launch_dependents;");
}
__device__ inline void await_earlier_kernels() {
    if constexpr (DEPENDENT_LAUNCH) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// Brings a line into the L2 cache. That is coherent, so this is safe while others still write the line.
__device__ inline void prefetch(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

__device__ inline void prefetch_all(const void* from, int bytes) {
    for (int at = threadIdx.x * 128; at < bytes; at += THREADS * 128) prefetch((const char*)from + at);
}

struct alignas(64) TensorMap { u64 words[16]; };
__device__ inline void prefetch(const TensorMap& map) {
    if (threadIdx.x == 0) asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Combines the values of each group of LANES neighbouring threads, and gives every member the result.
// All threads of a warp call this together, and all of a block if groups span warps.
template <int LANES, class T, class Op> __device__ T combine(T value, Op op, char* stage) {
#pragma unroll
    for (int gap = (LANES < 32 ? LANES : 32) / 2; gap > 0; gap /= 2)
        value = op(value, __shfl_xor_sync(~0u, value, gap));
    if constexpr (LANES > 32) {
        T* warps = (T*)stage;
        __syncthreads();
        if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
        __syncthreads();
        warps += threadIdx.x / LANES * (LANES / 32);
        value = warps[0];
#pragma unroll
        for (int warp = 1; warp < LANES / 32; warp++) value = op(value, warps[warp]);
    }
    return value;
}

// Whether this is the last of `count` threads to get here. It resets the counter. Its mates see what the others' mates
// wrote, if they meet it before and after.
__device__ inline bool count_arrival(unsigned* counter, unsigned count) {
    unsigned earlier;
    asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;" : "=r"(earlier) : "l"(counter), "r"(count - 1) : "memory");
    return earlier == count - 1;
}

// Whether this is the last of `blocks` to get here. It sees what the others wrote, and resets the counter.
__device__ inline bool arrives_last(unsigned* counter, unsigned blocks) {
    __threadfence();
    __syncthreads();
    const bool last = __syncthreads_or(threadIdx.x == 0 && atomicInc(counter, blocks - 1) == blocks - 1);
    __threadfence();
    return last;
}
