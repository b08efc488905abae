// The passes of a merge sort over lines of pairs, which are the last two dimensions of a shard.

struct alignas(16) Pair {
    i64 key, tie;
    __device__ bool operator<(const Pair& other) const { return key < other.key || (key == other.key && tie < other.tie); }
};

template <class T, int N> __device__ i64 count_lines(const Shard<T, N>& shard) {
    i64 lines = 1;
    for (int dim = 0; dim < N - 2; dim++) lines *= shard.size[dim];
    return lines;
}

template <class T, int N> __device__ Pair* line_of(const Shard<T, N>& shard, i64 line) {
    T* start = shard.data;
    for (int dim = N - 3; dim >= 0; line /= shard.size[dim--]) start += line % shard.size[dim] * shard.stride[dim];
    return (Pair*)start;
}

// A bitonic sort of each RUN. A block takes TILE pairs at a time, which may be the runs of many lines.
template <int TILE, i64 RUN, int N> __device__ void sort_runs(Shard<const i64, N> from, Shard<i64, N> to) {
    __shared__ Pair tile[TILE];
    constexpr i64 LAST = 0x7fffffffffffffff;
    const i64 len = from.size[N - 2], padded = (len + RUN - 1) / RUN * RUN, slots = count_lines(from) * padded;
    for (i64 first = (i64)blockIdx.x * TILE; first < slots; first += (i64)gridDim.x * TILE) {
        const auto is_live = [&](int i) { return first + i < slots && (first + i) % padded < len; };
        const auto place = [&](auto shard, int i) { return line_of(shard, (first + i) / padded) + (first + i) % padded; };
        for (int i = threadIdx.x; i < TILE; i += blockDim.x) tile[i] = is_live(i) ? *place(from, i) : Pair{LAST, LAST};
        for (int run = 1; run < RUN; run *= 2)
            for (int gap = run; gap > 0; gap /= 2) {
                __syncthreads();
                for (int i = threadIdx.x; i < TILE / 2; i += blockDim.x) {
                    const int low = 2 * i - (i & (gap - 1)), high = low ^ (gap == run ? 2 * run - 1 : gap);
                    const Pair a = tile[low], b = tile[high];
                    if (b < a) tile[low] = b, tile[high] = a;
                }
            }
        __syncthreads();
        for (int i = threadIdx.x; i < TILE; i += blockDim.x)
            if (is_live(i)) *place(to, i) = tile[i];
    }
}

// Merges each `run` with its neighbour. A pair moves on by as many places as the other run has pairs before it.
template <int N> __device__ void merge_runs(Shard<const i64, N> from, Shard<i64, N> to, i64 run) {
    const i64 len = from.size[N - 2], count = count_lines(from) * len;
    for (i64 number = (i64)blockIdx.x * blockDim.x + threadIdx.x; number < count; number += (i64)gridDim.x * blockDim.x) {
        const i64 line = number / len, at = number % len, own = at / run, other = (own ^ 1) * run;
        const Pair *pairs = line_of(from, line), pair = pairs[at];
        i64 low = other, high = other + run < len ? other + run : len;
        while (low < high) {
            const i64 middle = (low + high) / 2;
            const bool is_before = own % 2 ? !(pair < pairs[middle]) : pairs[middle] < pair;
            if (is_before) low = middle + 1;
            else high = middle;
        }
        line_of(to, line)[at - own % 2 * run + low - other] = pair;
    }
}
