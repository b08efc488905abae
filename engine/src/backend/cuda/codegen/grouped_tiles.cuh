// The GEMMs of `grouped.cuh` on the tensor cores. A block makes a tile of 16 rows for each warp by PANELS times 64
// columns, and takes 64 of the depth at a time through a ring of STAGES in shared memory.

// 64 rows of an operand by 64 of its depth, lying as they do in memory: contiguous ALONG the depth, or across it.
template <class T, bool ALONG> struct Panel : OtherRows<T, 64, 64> {
    // What lies past `rows` or `depth` is zeros. A whole number of warps, the FETCHERS, call this together.
    template <int FETCHERS = THREADS> __device__ void fetch(Matrix<const T> matrix, ix first_row, ix rows, ix first, ix depth) {
        const T* const corner = matrix.start + first_row * (i64)matrix.row_step + first * (i64)matrix.column_step;
        const ix pitch = ALONG ? matrix.row_step : matrix.column_step;
        const ix lines = ALONG ? rows - first_row : depth - first, length = ALONG ? depth - first : rows - first_row;
#pragma unroll
        for (int start = 0; start < 64; start += FETCHERS / 8) {
            const int line = start + threadIdx.x % FETCHERS / 8, at = threadIdx.x % 8 * 8;
            start_copy<16>(this->pack(line, at), corner + (line * pitch + at), line < lines && at < length);
        }
    }

    __device__ void read(OwnRows<T, 64>& own, int first_row) {
        const int lane = threadIdx.x % 32;
#pragma unroll
        for (int d = 0; d < 4; d++)
            load_four<!ALONG>(own.blocks[d], ALONG ? this->pack(first_row + lane % 16, d * 16 + lane / 16 * 8)
                                                   : this->pack(d * 16 + lane / 16 * 8 + lane % 8, first_row + lane / 8 % 2 * 8));
    }
};

// The left operand of a tile that is PANELS high, as one of the FETCHERS reads it.
template <class T, bool ALONG, int PANELS, int FETCHERS, class Find> struct LeftRows {
    static constexpr int APART = FETCHERS / 8, LINES = 64 / APART;
    Matrix<const T> matrix;
    ix first_row, rows, depth, found[PANELS * LINES];

    template <class Out>
    __device__ LeftRows(const Gemm<T, Out>& own, Matrix<const T> table, ix row, Find find)
        : matrix(LOOKS_UP<Find> ? table : own.left), first_row(row), rows(own.rows), depth(own.depth) {
        if constexpr (LOOKS_UP<Find>) {
#pragma unroll
            for (int i = 0; i < PANELS * LINES; i++) {
                const ix line = row + i * APART + threadIdx.x % FETCHERS / 8;
                found[i] = line < rows ? find(own.first_row + line) : -1;
            }
        }
    }

    __device__ void fetch(Panel<T, ALONG>& panel, int number, ix first) const {
        if constexpr (LOOKS_UP<Find>) {
#pragma unroll
            for (int i = 0; i < LINES; i++) {
                const int line = i * APART + threadIdx.x % FETCHERS / 8, at = threadIdx.x % 8 * 8;
                const ix row = found[number * LINES + i];
                start_copy<16>(panel.pack(line, at), matrix.at(row) + (first + at), row >= 0 && first + at < depth);
            }
        } else {
            panel.template fetch<FETCHERS>(matrix, first_row + number * 64, rows, first, depth);
        }
    }
};

struct Tile {
    ix group, number;
    Span span;
};

// Counts through the groups' tiles of `height` rows, up to the `wanted` one. Past the last, its group is -1.
// BY_DEPTH, each group has `down` tiles.
template <bool BY_DEPTH, class Spans> __device__ Tile find_tile(ix groups, Spans span, int height, ix down, ix wanted) {
    const int lane = threadIdx.x % 32;
    Tile found = {-1};
    if constexpr (BY_DEPTH) return wanted / down < groups ? Tile{wanted / down, wanted % down, span(wanted / down)} : found;
#pragma unroll 4
    for (ix first = 0; first < groups; first += 32) {
        const Span rows = span(least(first + lane, groups - 1));
        const ix own = first + lane < groups ? pieces(rows.end - rows.start, height) : 0;
        ix so_far = own;
#pragma unroll
        for (int gap = 1; gap < 32; gap *= 2) {
            const ix earlier = __shfl_up_sync(~0u, so_far, gap);
            if (lane >= gap) so_far += earlier;
        }
        const int finder = __ffs(__ballot_sync(~0u, so_far - own <= wanted && wanted < so_far)) - 1;
        const auto tell = [&](ix value) { return __shfl_sync(~0u, value, finder); };
        if (finder >= 0) found = {first + finder, tell(wanted - (so_far - own)), {tell(rows.start), tell(rows.end)}};
        wanted -= __shfl_sync(~0u, so_far, 31);
    }
    return found;
}

template <class T, bool BY_DEPTH, bool LEFT_ALONG, bool RIGHT_ALONG, int PANELS, int STAGES, class Spans, class Whole, class Find>
__device__ __forceinline__ void tiled_gemm(ix groups, Spans span, Whole whole, Find find, char* shared) {
    constexpr int WARPGROUPS = THREADS / 128, HEIGHT = WARPGROUPS * 64, AHEAD = STAGES - 1;
    struct Stage {
        Panel<T, LEFT_ALONG> left[WARPGROUPS];
        Panel<T, RIGHT_ALONG> right[PANELS];
    };
    Stage* const stages = (Stage*)shared;
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    const ix across = pieces(whole(0).columns, PANELS * 64), down = pieces(whole(0).rows, HEIGHT);
    await_earlier_kernels();
    trigger_dependent_launch();

    for (ix job = blockIdx.x; across > 0 && down > 0; job += gridDim.x) {
        const Tile tile = find_tile<BY_DEPTH>(groups, span, HEIGHT, down, job / across);
        if (tile.group < 0) return;
        const auto own = whole(tile.group).template within<BY_DEPTH>(tile.span);
        const ix row = tile.number * HEIGHT, column = job % across * PANELS * 64;
        const bool has_rows = row + warp * 16 / MMA_ROWS * MMA_ROWS < own.rows;
        const auto fetch_right = [&](ux step) {
            if (step * 64 >= own.depth) return;
#pragma unroll
            for (int p = 0; p < PANELS; p++)
                stages[step % STAGES].right[p].fetch(own.right, column + p * 64, own.columns, step * 64, own.depth);
        };
        __syncthreads();
        // The matrix sets out first, as the left rows may have to be looked up.
#pragma unroll
        for (int step = 0; step < AHEAD; step++) fetch_right(step);
        const LeftRows<T, LEFT_ALONG, WARPGROUPS, THREADS, Find> left_rows(own, whole(0).left, row, find);
        const auto fetch_left = [&](ux step) {
            if (step * 64 < own.depth) {
#pragma unroll
                for (int t = 0; t < WARPGROUPS; t++) left_rows.fetch(stages[step % STAGES].left[t], t, step * 64);
            }
            end_copies();
        };
        const auto fetch = [&](ux step) { fetch_right(step), fetch_left(step); };
#pragma unroll
        for (int step = 0; step < AHEAD; step++) fetch_left(step);
        Sums<64> sums[PANELS] = {};
        for (ux step = 0; step < pieces(own.depth, 64); step++) {
            await_copies<AHEAD - 1>();
            show_copies();
            __syncthreads();
            if (!has_rows) {
                fetch(step + AHEAD);
                continue;
            }
            Stage& stage = stages[step % STAGES];
            OwnRows<T, 64> left;
            stage.left[warp / 4].read(left, warp % 4 * 16);
#pragma unroll
            for (int p = 0; p < PANELS; p++) {
                if constexpr (RIGHT_ALONG) start_dots<T, 64, 64>(sums[p], left, stage.right[p], true);
                else start_mix<T, 64, 64>(sums[p], left, stage.right[p]);
            }
            fetch(step + AHEAD);
#pragma unroll
            for (int p = 0; p < PANELS; p++) await_mma<0>(sums[p]);
        }
#pragma unroll
        for (int p = 0; p < PANELS; p++)
            sums[p].write(own.corner(0, column + p * 64), row + warp * 16, own.rows, {1, 1}, own.columns - column - p * 64);
        if (job + gridDim.x >= across * (BY_DEPTH ? groups * down : down + groups - 1)) return;
    }
}
