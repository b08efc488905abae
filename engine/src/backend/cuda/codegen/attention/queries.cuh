// Attention for one query at a time, with a running softmax, so that its work follows the live keys.

// A query, where its result goes, and the keys that it sees: from `first` to below `end`.
template <class T> struct Query {
    const T *q, *k, *v;
    T* out;
    ix first, end;
};

// The distances, in elements, between neighbours in a row and between the rows of keys and values.
struct Steps { ix q, k, v, out, key, value; };

template <int N, class T> __device__ Pack<T, N> load_part(const T* row, int at, ix step) {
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

// A TEAM of threads, a warp or the block, takes a query. LANES of them share each key, in packs of PACK
// elements, and have LOADS keys in flight. A block may split a query's keys with up to SPLITS - 1 others.
// `query(row)` finds a query; with EARLY it reads only constants. `lowest` is the least finite score.
template <class T, class Real, int KEY, int VALUE, int PACK, int LANES, int LOADS, int TEAM, int SPLITS, bool EARLY,
          class Find>
__device__ __forceinline__ void attend(ix rows, Real scale, Real lowest, Steps steps, char* stage,
                                       unsigned* counters, char* shares, Find query) {
    constexpr int KEYS = TEAM / LANES, WARPS = TEAM / 32, SIZE = VALUE + 2, RUN = LANES * PACK;
    constexpr int KEY_PACKS = KEY > 0 ? (KEY + RUN - 1) / RUN : 1, VALUE_PACKS = (VALUE + RUN - 1) / RUN;
    const int member = threadIdx.x % TEAM, at = member % LANES * PACK, slot = member / LANES;
    const auto meet = [] { if constexpr (WARPS > 1) __syncthreads(); else __syncwarp(); };
    const ix first_job = (ix)blockIdx.x * (THREADS / TEAM) + threadIdx.x / TEAM;
    // Narrows a query to the keys of one split, and gives the number of splits that have any.
    const auto split = [](Query<T>& own, ix part) {
        const ix used = least(most(pieces(own.end - own.first, KEYS * LOADS), 1), SPLITS);
        const ix span = pieces(own.end - own.first, used);
        own.first += part * span;
        own.end = least(own.end, own.first + span);
        return used;
    };

    if (EARLY && first_job < rows * SPLITS) {
        Query<T> own = query(first_job / SPLITS);
        split(own, first_job % SPLITS);
        for (ix key = own.first + member; key < least(own.end, own.first + TEAM); key += TEAM) {
            for (int e = 0; e < KEY; e += 128 / sizeof(T)) prefetch(own.k + key * steps.key + e * steps.k);
            for (int e = 0; e < VALUE; e += 128 / sizeof(T)) prefetch(own.v + key * steps.value + e * steps.v);
        }
    }
    await_earlier_kernels();

    for (ix job = first_job; job < rows * SPLITS; job += (ix)gridDim.x * (THREADS / TEAM)) {
        const ix row = job / SPLITS, part = job % SPLITS;
        Query<T> own = query(row);
        const ix used = split(own, part);
        if (part >= used) continue;

        Pack<T, PACK> q[KEY_PACKS];
#pragma unroll
        for (int p = 0; p < KEY_PACKS; p++)
            if (p * RUN + at < KEY) q[p] = load_part<PACK>(own.q, p * RUN + at, steps.q);
        Real top = lowest, weight = 0, sums[VALUE_PACKS][PACK] = {};
        for (ix start = own.first; start < own.end; start += KEYS * LOADS) {
            Pack<T, PACK> k[LOADS][KEY_PACKS], v[LOADS][VALUE_PACKS];
#pragma unroll
            for (int l = 0; l < LOADS; l++) {
                const ix key = least(start + l * KEYS + slot, own.end - 1);
#pragma unroll
                for (int p = 0; p < KEY_PACKS; p++)
                    if (p * RUN + at < KEY) k[l][p] = load_part<PACK>(own.k + key * steps.key, p * RUN + at, steps.k);
#pragma unroll
                for (int p = 0; p < VALUE_PACKS; p++)
                    if (p * RUN + at < VALUE)
                        v[l][p] = load_part<PACK>(own.v + key * steps.value, p * RUN + at, steps.v);
            }
            Real scores[LOADS], raised = top;
#pragma unroll
            for (int l = 0; l < LOADS; l++) {
                Real score = 0;
#pragma unroll
                for (int i = 0; i < KEY_PACKS * PACK; i++)
                    if (i / PACK * RUN + at < KEY)
                        score = fma(widen(q[i / PACK][i % PACK]), widen(k[l][i / PACK][i % PACK]), score);
                scores[l] = scale * combine<LANES>(score, [](Real a, Real b) { return a + b; }, nullptr);
                raised = fmax(raised, scores[l]);
            }
#pragma unroll
            for (int gap = LANES; gap < 32; gap *= 2) raised = fmax(raised, __shfl_xor_sync(~0u, raised, gap));
            const Real fade = exp(top - raised);
            top = raised;
            weight *= fade;
#pragma unroll
            for (int i = 0; i < VALUE_PACKS * PACK; i++) sums[i / PACK][i % PACK] *= fade;
#pragma unroll
            for (int l = 0; l < LOADS; l++) {
                if (start + l * KEYS + slot >= own.end) break;
                const Real factor = exp(scores[l] - top);
                weight += factor;
#pragma unroll
                for (int i = 0; i < VALUE_PACKS * PACK; i++) {
                    Real& sum = sums[i / PACK][i % PACK];
                    if (i / PACK * RUN + at < VALUE) sum = fma(factor, widen(v[l][i / PACK][i % PACK]), sum);
                }
            }
        }

        const auto over_warp = [](Real sum) {
#pragma unroll
            for (int gap = LANES; gap < 32; gap *= 2) sum += __shfl_xor_sync(~0u, sum, gap);
            return sum;
        };
        Real* const share = (Real*)stage + threadIdx.x / 32 * SIZE;
        meet();
#pragma unroll
        for (int i = 0; i < VALUE_PACKS * PACK; i++) {
            const Real sum = over_warp(sums[i / PACK][i % PACK]);
            if (member % 32 < LANES && i / PACK * RUN + at < VALUE) share[i / PACK * RUN + at + i % PACK] = sum;
        }
        weight = over_warp(weight);
        if (member % 32 == 0) share[VALUE] = weight, share[VALUE + 1] = top;
        meet();

        const Real* const warps = (Real*)stage + threadIdx.x / TEAM * WARPS * SIZE;
        volatile Real* const blocks = (Real*)shares + row * SPLITS * SIZE;
        const auto store = [&](int column, Real sum) {
            own.out[column * steps.out] = narrow<T>(weight == 0 ? weight : sum / weight);
        };
        for (int column = member; column < VALUE; column += TEAM) {
            const Real sum = merge<VALUE>(warps, WARPS, column, weight, top);
            if (used == 1) {
                store(column, sum);
            } else {
                blocks[part * SIZE + column] = sum;
                if (column == 0) blocks[part * SIZE + VALUE] = weight, blocks[part * SIZE + VALUE + 1] = top;
            }
        }
        if (used > 1 && arrives_last(counters + row, used))
            for (int column = member; column < VALUE; column += TEAM)
                store(column, merge<VALUE>(blocks, used, column, weight, top));
    }
}
