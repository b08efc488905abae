// How flash attention fetches keys and values that each have an index of their own in a list, as in a paged cache.
// One warp fetches them, so every instruction counts: it finds the list once for a task, and gives whole pages to the TMA.

// The table's rows lie a STRIDE apart, and the indices a STEP. `list` and `locate` are those of `slot.cuh`, and the indices in
// `local` are those that this rank has rows for. The TMA's loaders, if any, take a whole step's lines, or a page of them.
template <int STEP, i64 STRIDE, class List, class Locate, class Whole, class Page> struct PagedLoader {
    static constexpr bool COPIES = true;
    List list;
    Locate locate;
    Span local;
    Whole whole;
    Page page;
};
template <int STEP, i64 STRIDE, class List, class Locate, class Whole, class Page>
__device__ PagedLoader<STEP, STRIDE, List, Locate, Whole, Page> paged_loader(List list, Locate locate, Span local, Whole whole, Page page) {
    return {list, locate, local, whole, page};
}

// Fetches the others of one task, a step at a time. Loads return in order, so one for an index would wait for all copies that started
// before it. A step therefore `expect`s its lines while the one before it has yet to be fetched.
template <class Loader, class T> struct OthersOfTask {
    const Loader& loader;

    __device__ OthersOfTask(const Loader& loader, Matrix<const T>) : loader(loader) {}
    __device__ void expect(Span) {}
    template <int WIDTH, class Tile> __device__ __forceinline__ void fetch(Tile& tile, Matrix<const T> matrix, Span lines, Barrier& filled) const {
        loader.template fetch<32, OTHERS, (WIDTH + 15) / 16 * 16>(tile, 0, 0, matrix, lines, {0, WIDTH}, filled);
    }
};

template <int STEP, i64 STRIDE, class List, class Locate, class Whole, class Page, class T>
struct OthersOfTask<PagedLoader<STEP, STRIDE, List, Locate, Whole, Page>, T> {
    static constexpr int ROUNDS = (OTHERS + 31) / 32;
    const PagedLoader<STEP, STRIDE, List, Locate, Whole, Page>& loader;
    const Listed<T> listed;
    // Those of the step that is fetched next, and of the one after it.
    i64 indices[ROUNDS], later[ROUNDS] = {};

    __device__ OthersOfTask(decltype(loader) loader, Matrix<const T> matrix) : loader(loader), listed(loader.list(matrix.start)) {}

    // A lane has one line in each round of 32: the one that a `CopyLoader` has it locate.
    static __device__ int own_line(int round) { return round * 32 + threadIdx.x % 32 / 8 + threadIdx.x % 8 * 4; }

    __device__ __forceinline__ void expect(Span lines) {
        const i64* const first = listed.indices + (lines.start + own_line(0)) * STEP;
#pragma unroll
        for (int r = 0; r < ROUNDS; r++) {
            indices[r] = later[r];
            if (own_line(r) < lines.end - lines.start) later[r] = __ldcg(first + r * 32 * STEP);
        }
    }

    // Fetches `count` lines in runs of RUN, if the rows of each run follow each other in the table.
    template <int RUN, int DEPTH, class Map, class Tile>
    __device__ __forceinline__ bool fetch_runs(const Map& map, Tile& tile, ix count, Barrier& filled) const {
        const auto row = [&](int round) { return (u64)(indices[round] - loader.local.start); };
        const auto first_row = [&](int line) { return __shfl_sync(~0u, (ix)row(line / 32), line % 32 / 4); };
        bool do_follow = true;
#pragma unroll
        for (int r = 0; r < ROUNDS; r++) {
            const ix first = RUN < 32 ? __shfl_sync(~0u, (ix)row(r), own_line(0) / RUN * RUN / 4) : first_row(0);
            const bool follows = row(r) < (u64)(loader.local.end - loader.local.start) & (ix)row(r) - first == own_line(r) % RUN;
            do_follow &= own_line(r) >= count | follows;
        }
        if (!__all_sync(~0u, do_follow)) return false;
        ix firsts[OTHERS / RUN];
#pragma unroll
        for (int run = 0; run < OTHERS / RUN; run++) firsts[run] = first_row(run * RUN);
        if (threadIdx.x % 32 == 0)
#pragma unroll
            for (int run = 0; run < OTHERS / RUN; run++) {
                const ix first = run * RUN < count ? firsts[run] : 0;
                map.template fetch_alone<RUN, DEPTH>(tile, run * RUN, 0, Matrix<const T>{listed.table, STRIDE, 1},
                                                     {first, first + count - run * RUN}, {0, DEPTH}, filled);
            }
        return true;
    }

    template <int WIDTH, class Tile> __device__ __forceinline__ void fetch(Tile& tile, Matrix<const T> matrix, Span lines, Barrier& filled) const {
        constexpr int DEPTH = (WIDTH + 15) / 16 * 16;
        if constexpr (IS_GIVEN<Whole>) {
            const ix count = lines.end - lines.start;
            if (fetch_runs<OTHERS, DEPTH>(loader.whole, tile, count, filled)) return;
            if (fetch_runs<PAGE_LINES, DEPTH>(loader.page, tile, count, filled)) return;
        }
        const auto locate = [&](auto, ix line, int) {
            i64 index = indices[0];
#pragma unroll
            for (int r = 1; r < ROUNDS; r++)
                if (line >= lines.start + r * 32) index = indices[r];
            const ix row = loader.locate(index);
            return row < 0 ? nullptr : listed.table + row * STRIDE;
        };
        CopyLoader<decltype(locate), true>{locate}.template fetch<32, OTHERS, DEPTH>(tile, 0, 0, matrix, lines, {0, WIDTH}, filled);
    }
};
