// Products of rows in registers with rows in shared memory, by each warp alone.
// They have ended when their functions return.

// The own rows of the threads that call these together.
constexpr int MMA_ROWS = 16;

// Rows in shared memory. Their padding spreads a column over all banks.
template <class T, int WIDTH, int OTHERS> struct alignas(16) OtherRows {
    T rows[OTHERS][WIDTH + 8];
    __device__ T* pack(int row, int column) { return &rows[row][column]; }
};

// Adds the product of `left` with the 16 x 8 matrix whose transpose is `right`.
template <class T> __device__ __forceinline__ void multiply(float* sum, const unsigned (&left)[4], const unsigned* right) {
#define MULTIPLY(TYPE)                                                                                               \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "                                               \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                            \
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                                                     \
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))
    if constexpr (IS_F16<T>) MULTIPLY("f16");
    else MULTIPLY("bf16");
}

// The product of each own row with each other row. It may be added to `dots`.
template <class T, int DEPTH, int OTHERS>
__device__ void start_dots(Sums<OTHERS>& dots, OwnRows<T, DEPTH>& own, OtherRows<T, DEPTH, OTHERS>& others, bool adds = false) {
    const int lane = threadIdx.x % 32;
    if (!adds) dots = {};
#pragma unroll
    for (int d = 0; d < DEPTH / 16; d++)
#pragma unroll
        for (int n = 0; n < OTHERS / 16; n++) {
            unsigned right[4];
            load_four<false>(right, others.pack(n * 16 + lane / 16 * 8 + lane % 8, d * 16 + lane / 8 % 2 * 8));
            multiply<T>(&dots[8 * n], own.blocks[d], right);
            multiply<T>(&dots[8 * n + 4], own.blocks[d], right + 2);
        }
}

// Adds the other rows, each times its weight.
template <class T, int WIDTH, int OTHERS>
__device__ void start_mix(Sums<WIDTH>& sums, OwnRows<T, OTHERS>& weights, OtherRows<T, WIDTH, OTHERS>& others) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int d = 0; d < OTHERS / 16; d++)
#pragma unroll
        for (int n = 0; n < WIDTH / 16; n++) {
            unsigned right[4];
            load_four<true>(right, others.pack(d * 16 + lane % 16, n * 16 + lane / 16 * 8));
            multiply<T>(&sums[8 * n], weights.blocks[d], right);
            multiply<T>(&sums[8 * n + 4], weights.blocks[d], right + 2);
        }
}

__device__ inline void show_copies() {}
template <int PENDING, int WIDTH> __device__ void await_mma(Sums<WIDTH>&) {}
