// Attention for one query at a time, with a running softmax, so that its work follows the live keys.

// A query, where its result goes, and the keys that it sees: from `first` to below `end`.
template <class T> struct Query {
    const T *q, *k, *v;
    T* out;
    ix first, end;
};

// The distances, in elements, between neighbours in a row and between the rows of keys and values.
struct Steps { ix q, k, v, out, key, value; };

template <int N, class T> __device__ Vectorised<T, N> load_part(const T* row, int at, ix step) {
    return load<N>(row + at * step);
}

// Each share of the keys leaves WIDTH weighted sums, then the sum of its weights, then its top score.
// This adds up `column` of several shares, on the scale of their common top score.
template <int WIDTH, class Real, class Shares>
__device__ Real merge(Shares shares, int count, int column, Real& weight, Real& top) {
    constexpr int SIZE = WIDTH + 2;
    top = shares[WIDTH + 1];
    for (int s = 1; s < count; s++) top = fmax(top, (Real)shares[s * SIZE + WIDTH + 1]);
    Real sum = weight = 0;
    for (int s = 0; s < count; s++) {
        const Real factor = exp(shares[s * SIZE + WIDTH + 1] - top);
        sum = fma(factor, (Real)shares[s * SIZE + column], sum);
        weight = fma(factor, (Real)shares[s * SIZE + WIDTH], weight);
    }
    return sum;
}

// QUERY_THREADS threads, a warp or the block, take a query. LANES of them share each key, in packs of LOAD_WIDTH
// elements, and have LOADS keys in flight. A block may split a query's keys with up to SPLITS - 1 others.
// `query(row)` finds a query; with EARLY, that and the keys can be found before the kernels ahead have ended.
// `lowest` is the least finite score.
// `find_key` and `find_value` are those of `slot.cuh`.
template <class T, class Real, int KEY, int VALUE, int LOAD_WIDTH, int LANES, int LOADS, int QUERY_THREADS, int SPLITS, bool EARLY,
          class Find, class FindKey, class FindValue>
__device__ __forceinline__ void attend(ix rows, Real scale, Real lowest, Steps steps, char* stage,
                                       unsigned* counters, char* shares, Find query, FindKey find_key, FindValue find_value) {
    constexpr int KEYS = QUERY_THREADS / LANES, WARPS = QUERY_THREADS / 32, SIZE = VALUE + 2, RUN = LANES * LOAD_WIDTH;
    constexpr int KEY_LOADS = KEY > 0 ? (KEY + RUN - 1) / RUN : 1, VALUE_LOADS = (VALUE + RUN - 1) / RUN;
    const int member = threadIdx.x % QUERY_THREADS, at = member % LANES * LOAD_WIDTH, slot = member / LANES;
    const auto meet = [] { if constexpr (WARPS > 1) __syncthreads(); else __syncwarp(); };
    const ix first_job = (ix)blockIdx.x * (THREADS / QUERY_THREADS) + threadIdx.x / QUERY_THREADS;
    // Narrows a query to the keys of one split, and gives the number of splits that have any.
    const auto split = [](Query<T>& own, ix part) {
        const ix used = least(most(pieces(own.end - own.first, KEYS * LOADS), 1), SPLITS);
        const ix span = pieces(own.end - own.first, used);
        own.first += part * span;
        own.end = least(own.end, own.first + span);
        return used;
    };

    if constexpr (!EARLY) await_earlier_kernels(), trigger_dependent_launch();
    for (ix job = first_job; job < rows * SPLITS; job += (ix)gridDim.x * (THREADS / QUERY_THREADS)) {
        const ix row = job / SPLITS, part = job % SPLITS;
        Query<T> own = query(row);
        const ix used = split(own, part);
        if (part >= used) continue;

        Vectorised<T, LOAD_WIDTH> q[KEY_LOADS];
        Real top = lowest, weight = 0, sums[VALUE_LOADS][LOAD_WIDTH] = {};
        for (ix start = own.first; start < own.end; start += KEYS * LOADS) {
            const T *of_keys[LOADS], *of_values[LOADS];
#pragma unroll
            for (int l = 0; l < LOADS; l++) {
                const ix key = least(start + l * KEYS + slot, own.end - 1);
                of_keys[l] = found_or_zeros(find_key, own.k + key * steps.key), of_values[l] = found_or_zeros(find_value, own.v + key * steps.value);
            }
            if (start == own.first) {
                if (EARLY && job == first_job) {
#pragma unroll
                    for (int l = 0; l < LOADS; l++) {
                        for (int e = at; e < KEY; e += RUN) prefetch(of_keys[l] + e * steps.k);
                        for (int e = at; e < VALUE; e += RUN) prefetch(of_values[l] + e * steps.v);
                    }
                }
                if constexpr (EARLY) await_earlier_kernels();
#pragma unroll
                for (int p = 0; p < KEY_LOADS; p++)
                    if (p * RUN + at < KEY) q[p] = load_part<LOAD_WIDTH>(own.q, p * RUN + at, steps.q);
            }
            Vectorised<T, LOAD_WIDTH> k[LOADS][KEY_LOADS], v[LOADS][VALUE_LOADS];
#pragma unroll
            for (int l = 0; l < LOADS; l++) {
#pragma unroll
                for (int p = 0; p < KEY_LOADS; p++)
                    if (p * RUN + at < KEY) k[l][p] = load_part<LOAD_WIDTH>(of_keys[l], p * RUN + at, steps.k);
#pragma unroll
                for (int p = 0; p < VALUE_LOADS; p++)
                    if (p * RUN + at < VALUE) v[l][p] = load_part<LOAD_WIDTH>(of_values[l], p * RUN + at, steps.v);
            }
            Real scores[LOADS], raised = top;
#pragma unroll
            for (int l = 0; l < LOADS; l++) {
                Real score = 0;
#pragma unroll
                for (int i = 0; i < KEY_LOADS * LOAD_WIDTH; i++)
                    if (i / LOAD_WIDTH * RUN + at < KEY)
                        score = fma(widen(q[i / LOAD_WIDTH][i % LOAD_WIDTH]), widen(k[l][i / LOAD_WIDTH][i % LOAD_WIDTH]), score);
                scores[l] = scale * combine<LANES>(score, [](Real a, Real b) { return a + b; }, nullptr);
                raised = fmax(raised, scores[l]);
            }
#pragma unroll
            for (int gap = LANES; gap < 32; gap *= 2) raised = fmax(raised, __shfl_xor_sync(~0u, raised, gap));
            const Real fade = exp(top - raised);
            top = raised;
            weight *= fade;
#pragma unroll
            for (int i = 0; i < VALUE_LOADS * LOAD_WIDTH; i++) sums[i / LOAD_WIDTH][i % LOAD_WIDTH] *= fade;
#pragma unroll
            for (int l = 0; l < LOADS; l++) {
                if (start + l * KEYS + slot >= own.end) break;
                const Real factor = exp(scores[l] - top);
                weight += factor;
#pragma unroll
                for (int i = 0; i < VALUE_LOADS * LOAD_WIDTH; i++) {
                    Real& sum = sums[i / LOAD_WIDTH][i % LOAD_WIDTH];
                    if (i / LOAD_WIDTH * RUN + at < VALUE) sum = fma(factor, widen(v[l][i / LOAD_WIDTH][i % LOAD_WIDTH]), sum);
                }
            }
        }

        if constexpr (EARLY) await_earlier_kernels();
        const auto over_warp = [](Real sum) {
#pragma unroll
            for (int gap = LANES; gap < 32; gap *= 2) sum += __shfl_xor_sync(~0u, sum, gap);
            return sum;
        };
        Real* const share = (Real*)stage + threadIdx.x / 32 * SIZE;
        meet();
#pragma unroll
        for (int i = 0; i < VALUE_LOADS * LOAD_WIDTH; i++) {
            const Real sum = over_warp(sums[i / LOAD_WIDTH][i % LOAD_WIDTH]);
            if (member % 32 < LANES && i / LOAD_WIDTH * RUN + at < VALUE) share[i / LOAD_WIDTH * RUN + at + i % LOAD_WIDTH] = sum;
        }
        weight = over_warp(weight);
        if (member % 32 == 0) share[VALUE] = weight, share[VALUE + 1] = top;
        meet();

        const Real* const warps = (Real*)stage + threadIdx.x / QUERY_THREADS * WARPS * SIZE;
        volatile Real* const blocks = (Real*)shares + row * SPLITS * SIZE;
        const auto store = [&](int column, Real sum) {
            own.out[column * steps.out] = narrow<T>(weight == 0 ? weight : sum / weight);
        };
        for (int column = member; column < VALUE; column += QUERY_THREADS) {
            const Real sum = merge<VALUE>(warps, WARPS, column, weight, top);
            if (used == 1) {
                store(column, sum);
            } else {
                blocks[part * SIZE + column] = sum;
                if (column == 0) blocks[part * SIZE + VALUE] = weight, blocks[part * SIZE + VALUE + 1] = top;
            }
        }
        if (used > 1 && arrives_last(counters + row, used))
            for (int column = member; column < VALUE; column += QUERY_THREADS)
                store(column, merge<VALUE>(blocks, used, column, weight, top));
    }
    // Later kernels count on this one's wait.
    if constexpr (EARLY) await_earlier_kernels();
}
