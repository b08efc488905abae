// The products of `warps.cuh`, by warpgroups (four warps), on compute capability 9.0. They read the other rows straight
// from shared memory, and run beside the code that follows until `await_mma`.

constexpr int MMA_ROWS = 64;

// Rows in panels of 64 columns. Within a row, the packs of 16 bytes change places as the tensor cores expect.
template <class T, int WIDTH, int OTHERS> struct alignas(1024) OtherRows {
    T panels[WIDTH / 64][OTHERS][64];
    __device__ T* pack(unsigned row, unsigned column) { return &panels[column / 64][row][column % 64 ^ row % 8 * 8]; }

    // Describes the matrix from a multiple of 8 rows on: its address, 1,024 bytes to the next 8 rows, and that order.
    __device__ u64 from(int row, int column) const {
        const unsigned offset = (column / 64 * OTHERS + row) * 128 + column % 64 * 2;
        return 1ull << 62 | 64ull << 32 | (64u << 16 | shared_address(this) / 16 % (1 << 14)) + offset / 16;
    }
};

// The product of `left` with 16 rows of N columns, or else with the transpose of N rows of 16. It may be added to `sum`.
template <class T, int N, bool BY_ROWS>
__device__ __forceinline__ void multiply(float* sum, unsigned (&left)[4], u64 right, int adds) {
#define FOUR(I) "+f"(sum[I]), "+f"(sum[I + 1]), "+f"(sum[I + 2]), "+f"(sum[I + 3])
#define SIXTEEN(I) FOUR(I), FOUR(I + 4), FOUR(I + 8), FOUR(I + 12)
#define FIRST_SUMS "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define OPERANDS "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "r"(adds), "n"((int)BY_ROWS)
#define MULTIPLY(TYPE)                                                                                               \
    if constexpr (N == 32)                                                                                           \
        asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %21, 0;"                                                  \
                     "wgmma.mma_async.sync.aligned.m64n32k16.f32." TYPE "." TYPE " {" FIRST_SUMS "},"                \
                     "{%16, %17, %18, %19}, %20, adds, 1, 1, %22; }" : SIXTEEN(0) : OPERANDS);                       \
    else                                                                                                             \
        asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %37, 0;"                                                  \
                     "wgmma.mma_async.sync.aligned.m64n64k16.f32." TYPE "." TYPE " {" FIRST_SUMS ","                 \
                     "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31},"              \
                     "{%32, %33, %34, %35}, %36, adds, 1, 1, %38; }" : SIXTEEN(0), SIXTEEN(16) : OPERANDS)
    if constexpr (IS_F16<T>) { MULTIPLY("f16"); }
    else { MULTIPLY("bf16"); }
}

// Keeps the compiler from moving the code that uses these registers past this point.
template <int WIDTH> __device__ __forceinline__ void pin(Sums<WIDTH>& sums) {
#pragma unroll
    for (int i = 0; i < sums.COUNT; i++) asm volatile("" : "+f"(sums[i])::"memory");
}
template <class T, int WIDTH> __device__ __forceinline__ void pin(OwnRows<T, WIDTH>& own) {
#pragma unroll
    for (int i = 0; i < WIDTH / 4; i++) asm volatile("" : "+r"(own.blocks[i / 4][i % 4])::"memory");
}

__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <class T, int DEPTH, int OTHERS>
__device__ __forceinline__ void start_dots(Sums<OTHERS>& dots, OwnRows<T, DEPTH>& own, OtherRows<T, DEPTH, OTHERS>& others,
                                           bool adds = false) {
    if (adds) pin(dots), pin(own);
    wgmma_fence();
#pragma unroll
    for (int d = 0; d < DEPTH / 16; d++)
        multiply<T, OTHERS, false>(dots.all, own.blocks[d], others.from(0, d * 16), adds || d > 0);
    wgmma_commit();
}

template <class T, int WIDTH, int OTHERS>
__device__ __forceinline__ void start_mix(Sums<WIDTH>& sums, OwnRows<T, OTHERS>& weights, OtherRows<T, WIDTH, OTHERS>& others) {
    pin(sums);
    pin(weights);
    wgmma_fence();
#pragma unroll
    for (int d = 0; d < OTHERS / 16; d++)
#pragma unroll
        for (int n = 0; n < WIDTH / 64; n++)
            multiply<T, 64, true>(&sums[32 * n], weights.blocks[d], others.from(d * 16, n * 64), true);
    wgmma_commit();
}

// Lets the tensor cores see what this thread has copied to shared memory.
__device__ __forceinline__ void show_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Waits for all but the last PENDING products, among which is the one that makes `sums`.
template <int PENDING, int WIDTH> __device__ __forceinline__ void await_mma(Sums<WIDTH>& sums) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
    pin(sums);
}
