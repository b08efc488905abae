// The GEMMs of `grouped.cuh` for so few rows that most have a matrix to themselves. Both operands are contiguous along
// the depth. A warp takes COLUMNS columns of one row, with LOADS packs of each in flight. Neighbouring blocks take
// neighbouring rows, so those of one group meet in the cache.
// With EARLY, the spans and the matrices are final before the earlier kernels have ended.
// `matrix(address)` loads LOAD_WIDTH elements of those, which may be quantised.
template <class T, int COLUMNS, int LOADS, int LOAD_WIDTH, bool EARLY, class Spans, class Whole, class Find, class Load>
__device__ __forceinline__ void grouped_gemv(ix groups, Spans span, Whole whole, Find find, Load matrix) {
    using Loaded = decltype(matrix((const T*)nullptr));
    constexpr int STEP = 32 * LOAD_WIDTH;
    const int lane = threadIdx.x % 32;
    const ix rows = whole(0).rows, columns = whole(0).columns, depth = whole(0).depth;
    const ix row = modulo(blockIdx.x, rows), first = (quotient(blockIdx.x, rows) * (THREADS / 32) + threadIdx.x / 32) * COLUMNS;
    if constexpr (!EARLY) await_earlier_kernels();
    int group = -1;
#pragma unroll 4
    for (ix start = 0; start < groups; start += 32) {
        const ix own = least(start + lane, groups - 1);
        const Span rows = span(own);
        group = rows.start <= row && row < rows.end ? own : group;
    }
    group = __reduce_max_sync(~0u, group);
    const bool has_work = row < rows && group >= 0 && first < columns;

    const auto own = whole(group);
    Loaded held[LOADS][COLUMNS];
    const auto fetch = [&](ix start) {
#pragma unroll
        for (int i = 0; i < LOADS * COLUMNS; i++) {
            const ix at = start + i % LOADS * STEP + lane * LOAD_WIDTH, column = least(first + i / LOADS, columns - 1);
            if (IS_PACKED<Loaded> || at < depth) held[i % LOADS][i / LOADS] = matrix(own.right.at(column) + least(at, depth - LOAD_WIDTH));
        }
    };
    if (has_work) fetch(0);
    if constexpr (EARLY) await_earlier_kernels();
    trigger_dependent_launch();
    if (!has_work) return;

    const T* const left = find(own.left.at(row));
    float sums[COLUMNS] = {};
    for (ix start = 0; start < depth && left; start += LOADS * STEP) {
        if (start > 0) fetch(start);
#pragma unroll
        for (int l = 0; l < LOADS; l++) {
            const ix at = start + l * STEP + lane * LOAD_WIDTH;
            if ((IS_PACKED<Loaded> ? start + l * STEP : at) >= depth) break;
            if constexpr (IS_PACKED<Loaded>) {
#pragma unroll
                for (int c = 0; c < COLUMNS; c++)
                    sums[c] += held[l][c].times([&](int p) { return at < depth ? load<8>(left + at + 8 * p) : Vectorised<T, 8>{}; });
            } else {
                const auto vector = load<LOAD_WIDTH>(left + at);
#pragma unroll
                for (int i = 0; i < LOAD_WIDTH * COLUMNS; i++)
                    sums[i % COLUMNS] = mul_add(widen(held[l][i % COLUMNS][i / COLUMNS]), widen(vector[i / COLUMNS]), sums[i % COLUMNS]);
            }
        }
    }
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
        const float sum = combine<32>(sums[c], [](float a, float b) { return a + b; }, nullptr);
        if (lane == c && first + c < columns) own.store(row, first + c, sum);
    }
}
