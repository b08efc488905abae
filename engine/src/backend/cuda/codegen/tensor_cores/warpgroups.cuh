// The products of `warps.cuh` by warpgroups (four warps), on compute capability 9.0. They read their tiles straight from
// shared memory, and run beside the code that follows until `await_mma`. The functions `wgmma` are generated.

// The rows of the threads that multiply together.
constexpr int MMA_ROWS = 64;

// Describes 16 of an operand's depth: its address, the steps to the next panel and to the next 8 lines, and the swizzle.
template <class Tile, bool K_MAJOR> __device__ __forceinline__ u64 describe(Operand<Tile, K_MAJOR> of, int depth) {
    const unsigned own = K_MAJOR ? of.first * 128 : of.first / 64 * Tile::PANEL_BYTES;
    const unsigned along = K_MAJOR ? depth / 64 * Tile::PANEL_BYTES + depth % 64 * 2 : depth * 128;
    const unsigned start = (shared_address(&of.tile) + own) / 16 % (1 << 14) | Tile::PANEL_BYTES / 16 << 16;
    return 1ull << 62 | 64ull << 32 | start + along / 16;
}

// Keeps the compiler from moving the code that uses these registers past this point.
template <int WIDTH> __device__ __forceinline__ void pin(Sums<WIDTH>& sums) {
#pragma unroll
    for (int i = 0; i < sums.COUNT; i++) asm volatile("" : "+f"(sums[i])::"memory");
}
template <class T, int DEPTH> __device__ __forceinline__ void pin(Weights<T, DEPTH>& weights) {
#pragma unroll
    for (int i = 0; i < DEPTH / 4; i++) asm volatile("" : "+r"(weights.blocks[i / 4][i % 4])::"memory");
}

__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int DEPTH, bool ADDS, int WIDTH, class Left, bool LEFT_K_MAJOR, class Right, bool RIGHT_K_MAJOR>
__device__ __forceinline__ void start_mma(Sums<WIDTH>& sums, Operand<Left, LEFT_K_MAJOR> left, Operand<Right, RIGHT_K_MAJOR> right) {
    if constexpr (ADDS) pin(sums);
    wgmma_fence();
#pragma unroll
    for (int d = 0; d < DEPTH; d += 16)
        wgmma<!LEFT_K_MAJOR, !RIGHT_K_MAJOR>(sums, describe(left, d), describe(right, d), ADDS || d > 0);
    wgmma_commit();
}

template <class T, int DEPTH, int WIDTH, class Right>
__device__ __forceinline__ void start_mix(Sums<WIDTH>& sums, Weights<T, DEPTH>& weights, Right& lines) {
    pin(sums);
    pin(weights);
    wgmma_fence();
#pragma unroll
    for (int d = 0; d < DEPTH; d += 16) wgmma<true>(sums, weights.blocks[d / 16], describe(operand<false>(lines), d));
    wgmma_commit();
}

// Waits for all but the last PENDING products, among which is the one that makes `sums`.
template <int PENDING, class... All> __device__ __forceinline__ void await_mma(All&... sums) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
    (pin(sums), ...);
}
