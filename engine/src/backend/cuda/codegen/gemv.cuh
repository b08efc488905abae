// GEMV: products of matrices with a few vectors. They are bound by memory, so each thread keeps a batch of
// vectorised loads in flight, and the first batch starts before the kernel ahead has ended.

// Both buffers start at a multiple of 16 bytes.
template <int LEN, class T> __device__ void copy_all(T* to, const T* from) {
    constexpr int N = 16 / sizeof(T), WHOLE = LEN / N * N;
#pragma unroll
    for (int start = 0; start < WHOLE; start += THREADS * N) {
        const int at = start + threadIdx.x * N;
        if (at < WHOLE) *(uint4*)(to + at) = *(const uint4*)(from + at);
    }
    if (WHOLE + threadIdx.x < LEN) to[WHOLE + threadIdx.x] = from[WHOLE + threadIdx.x];
}

// A block works on a tile of rows at a time, of DOTS matrices and VECTORS vectors. LANES threads share the
// `depth` of a row, with LOADS packs each in flight. A pack is DEEP elements of one row, or one element each
// of WIDE rows. With ACROSS, neighbouring threads take neighbouring rows. EARLY matrices are constants.
//
// Blocks that start beside an earlier kernel land unevenly on the multiprocessors, and so run at different
// speeds. With a `counter`, they take each tile after their first from it. It wraps to 0 at the last claim.
//
//   matrix(dot, row, k)   loads a pack of a matrix, or DEEP quantised weights
//   vector(row, which, k) loads DEEP elements of a vector, or 8 for those
//   prepare()             is the prologue, which makes the vector once for the block
//   epilogue(row, which)  loads what a result needs besides its sums, and gives the function that stores it
template <class Sum, int DOTS, int VECTORS, int LANES, int LOADS, int DEEP, int WIDE, bool ACROSS, bool EARLY,
          class Matrix, class Vector, class Prepare, class Epilogue>
__device__ __forceinline__ void gemv(ix block, ix blocks, ix rows, ix vectors, ix depth, char* stage,
                                     unsigned* counter, Matrix matrix, Vector vector, Prepare prepare,
                                     Epilogue epilogue) {
    constexpr int SLOTS = THREADS / LANES, TILE = SLOTS * WIDE, STEP = LANES * DEEP;
    // A warp's lanes for one row are from NEAR to below FAR apart. PARTS warps share the row.
    constexpr int NEAR = ACROSS ? SLOTS : 1, FAR = ACROSS || LANES > 32 ? 32 : LANES, PARTS = LANES * NEAR / FAR;
    const int thread = threadIdx.x;
    const int lane = ACROSS ? thread / SLOTS : thread % LANES, slot = ACROSS ? thread % SLOTS : thread / LANES;
    const ix tiles = vectors > 0 ? pieces(rows, TILE) : 0;
    // Threads past the end repeat the last row, and their sums are dropped.
    const auto row_in = [&](ix tile) { return least(tile * TILE + slot * WIDE, rows - WIDE); };

    using Loaded = decltype(matrix(0, 0, 0));
    Loaded held[LOADS][DOTS];
    const auto fetch = [&](ix tile, ix start) {
        if (tile >= tiles) return;
#pragma unroll
        for (int l = 0; l < LOADS; l++) {
            const ix k = start + l * STEP + lane * DEEP;
#pragma unroll
            for (int d = 0; d < DOTS; d++)
                if (IS_PACKED<Loaded> || k < depth) held[l][d] = matrix(d, row_in(tile), IS_PACKED<Loaded> ? least(k, depth - DEEP) : k);
        }
    };
    if constexpr (EARLY) fetch(block, 0);
    await_earlier_kernels();
    if constexpr (!EARLY) fetch(block, 0);
    prepare();

    __shared__ ix claimed;
    for (ix tile = block, next; tile < tiles; tile = next) {
        const ix row = tile * TILE + thread % TILE, which = thread / TILE;
        // The epilogue's loads precede the barrier, so that using them never waits for the next batch.
        const auto finish = epilogue(least(row, rows - 1), least(which, vectors - 1));
        if (thread == 0) claimed = blocks + (counter ? atomicInc(counter, tiles - 1) : tile);
        __syncthreads();
        next = claimed;
        Sum sums[DOTS][VECTORS][WIDE] = {};
        for (ix start = 0; start < depth; start += LOADS * STEP) {
#pragma unroll
            for (int l = 0; l < LOADS; l++) {
                const ix k = start + l * STEP + lane * DEEP;
                if ((IS_PACKED<Loaded> ? start + l * STEP : k) >= depth) break;
#pragma unroll
                for (int v = 0; v < VECTORS; v++) {
                    const auto x_at = [&](ix k) { return vector(row_in(tile), least(v, vectors - 1), k); };
                    if constexpr (IS_PACKED<Loaded>) {
#pragma unroll
                        for (int d = 0; d < DOTS; d++)
                            sums[d][v][0] += held[l][d].times([&](int p) { return k < depth ? x_at(k + 8 * p) : decltype(x_at(0)){}; });
                    } else {
                        const auto x = x_at(k);
#pragma unroll
                        for (int e = 0; e < DEEP * WIDE; e++)
#pragma unroll
                            for (int d = 0; d < DOTS; d++) {
                                Sum& sum = sums[d][v][e % WIDE];
                                sum = mul_add(widen(held[l][d][e]), widen(x[e % DEEP]), sum);
                            }
                    }
                }
            }
            const bool more = start + LOADS * STEP < depth;
            fetch(more ? tile : next, more ? start + LOADS * STEP : 0);
        }

        auto parts = (Sum(*)[DOTS][VECTORS * TILE])stage;
#pragma unroll
        for (int i = 0; i < DOTS * VECTORS * WIDE; i++) {
            const int d = i / (VECTORS * WIDE), v = i / WIDE % VECTORS, w = i % WIDE;
            Sum sum = sums[d][v][w];
#pragma unroll
            for (int gap = NEAR; gap < FAR; gap *= 2) sum = add(sum, __shfl_xor_sync(~0u, sum, gap));
            if (lane % (FAR / NEAR) == 0) parts[lane / (FAR / NEAR)][d][v * TILE + slot * WIDE + w] = sum;
        }
        __syncthreads();
        if (row < rows && which < vectors) {
            Sum totals[DOTS] = {};
#pragma unroll
            for (int i = 0; i < PARTS * DOTS; i++)
                totals[i % DOTS] = add(totals[i % DOTS], parts[i / DOTS][i % DOTS][thread]);
            finish(totals);
        }
    }
}
