template <bool ADDS, class T> __device__ void put(T* to, T value) {
    if constexpr (ADDS) *to = add(*to, value);
    else *to = value;
}

// Puts slice `j` of each line at that line's element `target(0, j)`, in the order of `j`. A warp takes 32 lines, and the
// targets that are equal modulo CLASSES.
template <int CLASSES, bool ADDS, class Target, class From, class To>
__device__ void scatter(ix lines, ix slices, Target target, From from, To to) {
    constexpr int WARPS = THREADS / 32, AHEAD = 8;
    const int lane = threadIdx.x % 32;
    const ix bands = pieces(lines, 32);
    for (ix job = blockIdx.x * WARPS + threadIdx.x / 32; job < bands * CLASSES; job += gridDim.x * WARPS) {
        const ix line = job % bands * 32 + lane, own_class = job / bands;
        for (ix first = 0; first < slices; first += AHEAD * 32) {
            ix targets[AHEAD];
#pragma unroll
            for (int a = 0; a < AHEAD; a++) targets[a] = target(0, least(first + a * 32 + lane, slices - 1));
#pragma unroll
            for (int a = 0; a < AHEAD; a++) {
                const bool is_own = first + a * 32 + lane < slices && targets[a] >= 0 && targets[a] % CLASSES == own_class;
                for (unsigned left = __ballot_sync(~0u, is_own); left; left &= left - 1) {
                    const int next = __ffs(left) - 1;
                    const ix k = __shfl_sync(~0u, targets[a], next);
                    if (line < lines) put<ADDS>(to(line, k), *from(line, first + a * 32 + next));
                }
            }
        }
    }
}

// The same where each line has targets of its own. A warp takes a line, and its lanes take turns where they meet.
template <bool ADDS, class Target, class From, class To>
__device__ void scatter_each_line(ix lines, ix slices, Target target, From from, To to) {
    constexpr int WARPS = THREADS / 32;
    const int lane = threadIdx.x % 32;
    for (ix line = blockIdx.x * WARPS + threadIdx.x / 32; line < lines; line += gridDim.x * WARPS)
        for (ix j = lane; j - lane < slices; j += 32) {
            const ix k = j < slices ? target(line, j) : -1;
            const int earlier = __popc(__match_any_sync(~0u, k) & ((1u << lane) - 1)), own_turn = k < 0 ? -1 : earlier;
            for (int turn = 0; __any_sync(~0u, own_turn >= turn); turn++) {
                if (own_turn == turn) put<ADDS>(to(line, k), *from(line, j));
                __syncwarp();
            }
        }
}

template <class Target, class From, class To>
__device__ void scatter_integers(ix lines, ix slices, Target target, From from, To to) {
    for (ix at = blockIdx.x * THREADS + threadIdx.x; at < lines * slices; at += gridDim.x * THREADS) {
        const ix line = at % lines, k = target(line, at / lines);
        const auto value = *from(line, at / lines);
        if (k < 0 || value == 0) continue;
        if constexpr (sizeof(value) == 8) atomicAdd((u64*)to(line, k), (u64)value);
        else atomicAdd(to(line, k), value);
    }
}

// Copies slice `j` of each line, which has `len` elements, to `target(index(line, j))`, unless a later slice has that index.
template <int PACK, int LOADS, class Index, class Target, class From, class To>
__device__ void scatter_slices(ix lines, ix slices, ix len, Index index, Target target, From from, To to) {
    constexpr int WARPS = THREADS / 32, RUN = 32 * PACK;
    const int lane = threadIdx.x % 32;
    const ix parts = pieces(len, RUN * LOADS);
    for (ix job = blockIdx.x * WARPS + threadIdx.x / 32; job < lines * slices * parts; job += gridDim.x * WARPS) {
        const ix first = (ux)job % parts * RUN * LOADS + lane * PACK, j = (ux)job / parts % slices, line = (ux)job / parts / slices;
        const i64 own = index(line, j);
        decltype(load<PACK>(from(0, 0, 0))) packs[LOADS];
#pragma unroll
        for (int l = 0; l < LOADS; l++)
            if (first + l * RUN < len) packs[l] = load<PACK>(from(line, j, first + l * RUN));
        bool is_replaced = false;
#pragma unroll 8
        for (ix later = j + 1 + lane; later < slices; later += 32) is_replaced |= index(line, later) == own;
        const ix k = target(own);
        if (__any_sync(~0u, is_replaced) || k < 0) continue;
#pragma unroll
        for (int l = 0; l < LOADS; l++)
            if (first + l * RUN < len) store(to(line, k, first + l * RUN), packs[l]);
    }
}

// Running sums, with a warp for each line.
template <class From, class To> __device__ void scan(ix lines, ix length, From from, To to) {
    constexpr int WARPS = THREADS / 32, AHEAD = 8;
    const int lane = threadIdx.x % 32;
    for (ix line = blockIdx.x * WARPS + threadIdx.x / 32; line < lines; line += gridDim.x * WARPS) {
        decltype(+*to(line, 0)) total = 0, sums[AHEAD];
        for (ix first = lane; first - lane < length; first += AHEAD * 32) {
#pragma unroll
            for (int a = 0; a < AHEAD; a++) sums[a] = first + a * 32 < length ? *from(line, first + a * 32) : 0;
#pragma unroll
            for (int a = 0; a < AHEAD; a++) {
#pragma unroll
                for (int gap = 1; gap < 32; gap *= 2) {
                    const auto earlier = __shfl_up_sync(~0u, sums[a], gap);
                    if (lane >= gap) sums[a] = add(earlier, sums[a]);
                }
                if (first + a * 32 < length) *to(line, first + a * 32) = add(total, sums[a]);
                total = add(total, __shfl_sync(~0u, sums[a], 31));
            }
        }
    }
}
