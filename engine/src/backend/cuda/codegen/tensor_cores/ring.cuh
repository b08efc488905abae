// Tiles in shared memory, and the rings through which fetching warps hand them to multiplying ones.

__device__ inline unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// LINES lines of a matrix, in panels of 128 bytes. Within a line, the packs of 16 bytes change places (the swizzle), so
// that a column lies in all banks. The tensor cores and the TMA know this layout.
template <class T, int LINES, int WIDTH> struct alignas(1024) Tile {
    static constexpr int PACK = 16 / sizeof(T), PANEL = 8 * PACK, PANEL_BYTES = LINES * 128;
    typedef T Element;
    T panels[(WIDTH + PANEL - 1) / PANEL][LINES][PANEL];

    __device__ T* at(unsigned line, unsigned column) { return &panels[column / PANEL][line][column % PANEL ^ line % 8 * PACK]; }
};

// An operand of a product, from its row `first` on. If it is K_MAJOR its rows are the tile's lines, and else its columns.
template <class Tile, bool K_MAJOR> struct Operand {
    Tile& tile;
    int first;
};
template <bool K_MAJOR, class Tile> __device__ Operand<Tile, K_MAJOR> operand(Tile& tile, int first = 0) { return {tile, first}; }

struct Barrier {
    u64 state;

    __device__ void expect(unsigned arrivals) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    }

    // A whole warp arrives as one.
    __device__ void arrive() {
        __syncwarp();
        if (threadIdx.x % 32 == 0)
            asm volatile("{ .reg .b64 old; mbarrier.arrive.shared.b64 old, [%0]; }" ::"r"(shared_address(this)) : "memory");
    }

    // Keeps the round open until this thread's copies so far have ended.
    __device__ void hold_for_copies() {
        asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
    }

    // Waits for the end of the round with this parity. Only this block's own warps take part, so only a fault in these
    // templates can pass the limit, which is some seconds at the least.
    __device__ void await(unsigned parity) {
#if __CUDA_ARCH__ >= 900
#define POLL "try_wait"
#else
#define POLL "test_wait"
#endif
        asm volatile("{ .reg .pred p; .reg .u32 tries; mov.u32 tries, 0; again:"
                     "mbarrier." POLL ".parity.shared.b64 p, [%0], %1; @p bra ended;"
                     "add.u32 tries, tries, 1; setp.lt.u32 p, tries, 1 << 28; @p bra again; trap; ended: }"
                     ::"r"(shared_address(this)), "r"(parity) : "memory");
    }
};

template <int STAGES> struct RingBarriers {
    Barrier filled[STAGES], used[STAGES];

    // The block must meet before it uses them.
    __device__ void start(int fetching_warps, int multiplying_warps) {
        if (threadIdx.x < STAGES) filled[threadIdx.x].expect(fetching_warps), used[threadIdx.x].expect(multiplying_warps);
    }
};

// Lets the TMA and a warpgroup's products see what ordinary instructions have written to shared memory.
__device__ __forceinline__ void show_writes() {
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// A warp's place in a ring. With HAS_COPIES, the fetching threads copy themselves, and not only through the TMA.
template <int STAGES, bool HAS_COPIES> struct Ring {
    RingBarriers<STAGES>& barriers;
    unsigned stage = 0, parity = 0;

    __device__ Barrier& await_empty() { return barriers.used[stage].await(parity ^ 1), barriers.filled[stage]; }

    __device__ void publish() {
        if constexpr (HAS_COPIES) barriers.filled[stage].hold_for_copies();
        barriers.filled[stage].arrive();
        advance();
    }

    // Waits for the next stage, and gives its number.
    __device__ unsigned take() {
        const unsigned taken = stage;
        barriers.filled[stage].await(parity);
        if constexpr (HAS_COPIES) show_writes();
        return advance(), taken;
    }

    __device__ void release(unsigned taken) { barriers.used[taken].arrive(); }

    __device__ void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }
};

// Starts a copy of BYTES to shared memory, of which those past `live` are zeros and are not read.
template <int BYTES> __device__ __forceinline__ void start_copy(void* to, const void* from, unsigned live) {
    if constexpr (BYTES == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(live) : "memory");
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from), "r"(live) : "memory");
}

// The same for all 16 bytes or none, which takes far fewer instructions.
__device__ __forceinline__ void start_whole_copy(void* to, const void* from, bool is_live) {
    asm volatile("{ .reg .pred zeros; setp.eq.u32 zeros, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, zeros; }"
                 ::"r"(shared_address(to)), "l"(from), "r"((unsigned)is_live) : "memory");
}

// A thread must not end before its copies have.
__device__ __forceinline__ void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A loader fills LINES x WIDTH of a tile, from its `line` and `column` on, with the `lines` and `columns` of a matrix
// whose lines are contiguous and aligned. What lies past those is zeros. A team of FETCHERS among the last threads calls it.

// This thread's number in its team.
template <int FETCHERS> __device__ unsigned fetcher() { return (threadIdx.x - (THREADS - FETCHERS)) % FETCHERS; }

// The pointer of lane `i` among the 8 that copy the same lines as this one.
template <class T> __device__ const T* of_mate(const T* own, int i) { return (const T*)__shfl_sync(~0u, (u64)own, threadIdx.x % 32 / 8 * 8 + i); }

// `locate(matrix, line, i)` says where a line starts, which is this thread's `i`th of 8, or gives null for zeros.
// If that IS_COSTLY, a warp's lanes locate one line each, and tell each other.
template <class Locate, bool IS_COSTLY = false> struct CopyLoader {
    static constexpr bool COPIES = true;
    Locate locate;

    template <int FETCHERS, int LINES, int WIDTH, class Tile, class T>
    __device__ __forceinline__ void fetch(Tile& tile, int line, int column, Matrix<const T> matrix, Span lines, Span columns,
                                          Barrier&) const {
        constexpr int APART = FETCHERS / 8, TOGETHER = LINES < 8 * APART ? (LINES + APART - 1) / APART : 8;
        const unsigned thread = fetcher<FETCHERS>();
#pragma unroll 1
        for (int round = 0; round + thread / 8 < LINES; round += TOGETHER * APART) {
            const int first = round + thread / 8;
            // The swizzle repeats every 8 lines, so most of this is constant.
            const auto place = [&](int i, int at) {
                return tile.at(line + thread / 8 + i * APART % 8, column + at) + (round + i * APART / 8 * 8) * Tile::PANEL;
            };
            const auto start = [&](int i) -> const T* {
                const ix own = lines.start + first + i * APART;
                return own < lines.end ? locate(matrix, own, i) : nullptr;
            };
            const T *starts[TOGETHER], *told = IS_COSTLY && thread % 8 < TOGETHER ? start(thread % 8) : nullptr;
#pragma unroll
            for (int i = 0; i < TOGETHER; i++) starts[i] = IS_COSTLY ? of_mate(told, i) : start(i);
            const auto copy_all = [&](auto copy) {
#pragma unroll
                for (int panel = 0; panel < WIDTH; panel += Tile::PANEL) {
                    const int at = panel + thread % 8 * Tile::PACK;
                    const unsigned live = least(most(columns.end - columns.start - at, 0), Tile::PACK) * sizeof(T);
#pragma unroll
                    for (int i = 0; i < TOGETHER; i++)
                        if (at < WIDTH && (LINES % (TOGETHER * APART) == 0 || first + i * APART < LINES))
                            copy(place(i, at), starts[i] + (columns.start + at), starts[i], live);
                }
            };
            if (columns.end - columns.start >= WIDTH) copy_all([](T* to, const T* from, bool has_line, unsigned) { start_whole_copy(to, from, has_line); });
            else copy_all([](T* to, const T* from, bool has_line, unsigned live) { start_copy<16>(to, from, has_line ? live : 0); });
        }
    }
};
template <class Locate> __device__ CopyLoader<Locate> copy_loader(Locate locate) { return {locate}; }

struct InLines {
    template <class T> __device__ const T* operator()(Matrix<const T> matrix, ix line, int) const { return matrix.at(line); }
};

// For a load slot that looks lines up.
template <class Find> struct InTable {
    Find find;
    template <class T> __device__ const T* operator()(Matrix<const T> matrix, ix line, int) const { return find(matrix.at(line)); }
};
template <class Find> using LookupLoader = CopyLoader<InTable<Find>, true>;

// For any other load slot. `compute(operand, address)` gives a pack. A thread starts the loads of several before it stores one.
template <class Compute> struct ComputeLoader {
    static constexpr bool COPIES = true;
    Compute compute;
    int operand;

    template <int FETCHERS, int LINES, int WIDTH, class Tile, class T>
    __device__ __forceinline__ void fetch(Tile& tile, int line, int column, Matrix<const T> matrix, Span lines, Span columns,
                                          Barrier&) const {
        constexpr int PACK = Tile::PACK, ACROSS = WIDTH / PACK, TURNS = (LINES * ACROSS + FETCHERS - 1) / FETCHERS;
        constexpr int TOGETHER = TURNS < 8 ? TURNS : 8;
        const ix down = lines.end - lines.start, across = columns.end - columns.start;
#pragma unroll 1
        for (unsigned first = fetcher<FETCHERS>(); first < LINES * ACROSS; first += TOGETHER * FETCHERS) {
            const auto line_of = [&](int i) -> int { return (first + i * FETCHERS) / ACROSS; };
            const auto column_of = [&](int i) -> int { return (first + i * FETCHERS) % ACROSS * PACK; };
            Vectorised<T, PACK> packs[TOGETHER] = {};
            if (down > 0 && across > 0) {
#pragma unroll
                for (int i = 0; i < TOGETHER; i++)
                    packs[i] = compute(operand, matrix.at(lines.start + least(line_of(i), down - 1)) + columns.start +
                                                    least(column_of(i), (across - 1) / PACK * PACK));
            }
#pragma unroll
            for (int i = 0; i < TOGETHER; i++) {
                const ix live = line_of(i) < down ? across - column_of(i) : 0;
                if (live < PACK) {
                    const auto whole = packs[i];
#pragma unroll
                    for (int e = 0; e < PACK; e++) packs[i].set(e, e < live ? whole[e] : T{});
                }
                if (line_of(i) < LINES) store(tile.at(line + line_of(i), column + column_of(i)), packs[i]);
            }
        }
        show_writes();
    }
};

// For a slot of quantised weights, in lines along the depth. `load(operand, address, ahead)` gives a `Packed`. It fetches in two
// parts, so that the loads of several operands are under way together.
template <class Load> struct PackedLoader {
    static constexpr bool COPIES = true;
    Load load;
    int operand;

    // Starts the loads, and gives the function that widens them into a tile. Lines past the end repeat the last, as their sums
    // are dropped.
    template <int FETCHERS, int LINES, int WIDTH, class T>
    __device__ __forceinline__ auto start(Matrix<const T> matrix, Span lines, Span columns) const {
        using Loaded = decltype(load(0, matrix.start, 0));
        constexpr int LEN = Loaded::LEN, ACROSS = WIDTH / LEN, APART = FETCHERS / ACROSS, TURNS = (LINES + APART - 1) / APART;
        constexpr int AHEAD = 4 * WIDTH > 16 * LEN ? 4 * WIDTH : 16 * LEN;
        const int line = fetcher<FETCHERS>() / ACROSS, column = fetcher<FETCHERS>() % ACROSS * LEN;
        const ix own = columns.start + column;
        const int ahead = own % (2 * LEN) == 0 && own + AHEAD < columns.end ? AHEAD / LEN * 4 : 0;
        Loaded loads[TURNS] = {};
        if (own < columns.end) {
#pragma unroll
            for (int i = 0; i < TURNS; i++) loads[i] = load(operand, matrix.at(least(lines.start + line + i * APART, lines.end - 1)) + own, ahead);
        }
        return [=](auto& tile, int first) {
#pragma unroll
            for (int i = 0; i < TURNS; i++)
                if ((i + 1) * APART <= LINES || line + i * APART < LINES)
                    loads[i].widen(ACROSS > 8 / Loaded::PACKS ? Loaded::own_turn() : 0, [&](int p, const Vectorised<T, 8>& pack) {
                        store(tile.at(first + line + i * APART, column + 8 * p), pack);
                    });
        };
    }
};
template <class Load> constexpr bool IS_PACKED<PackedLoader<Load>> = true;

// The TMA, from compute capability 9.0. `tensor_map.rs` says how the map's coordinates name any lines of the buffer.
// An instruction fetches JOINED panels. What is READ_ONCE is the first to leave the cache.
template <class T, int JOINED, bool READ_ONCE> struct MapLoader {
    static constexpr bool COPIES = false;
    const TensorMap& map;
    const T* buffer;

    template <int FETCHERS, int LINES, int WIDTH, class Tile>
    __device__ __forceinline__ void fetch(Tile& tile, int line, int column, Matrix<const T> matrix, Span lines, Span columns,
                                          Barrier& filled) const {
        if (fetcher<FETCHERS>() == 0) fetch_alone<LINES, WIDTH>(tile, line, column, matrix, lines, columns, filled);
    }

    // The same for one thread, so that several can each fetch a part of the tile.
    template <int LINES, int WIDTH, class Tile>
    __device__ __forceinline__ void fetch_alone(Tile& tile, int line, int column, Matrix<const T> matrix, Span lines, Span columns,
                                                Barrier& filled) const {
        constexpr int PANELS = (WIDTH + Tile::PANEL - 1) / Tile::PANEL, FAR = 1 << 30;
        u64 policy = 0;
        if constexpr (READ_ONCE) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
        const int count = least(most(lines.end - lines.start, 0), LINES);
        const int end = (u64)(matrix.start - buffer + (lines.start + count) * (i64)matrix.row_step) / Tile::PACK;
        asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(shared_address(&filled)), "n"(PANELS * LINES * 128) : "memory");
#pragma unroll
        for (int p = 0; p < PANELS; p += JOINED) {
#define FETCH_TILE(HINT, POLICY)                                                                                     \
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes" HINT                  \
                 "[%0], [%1, {%2, %3, %4, %5, %6}], [%7]" POLICY ";"                                                 \
                 ::"r"(shared_address(tile.at(line, column + p * Tile::PANEL))), "l"(&map),                          \
                   "r"(JOINED > 1 ? 0 : (int)columns.start + p * Tile::PANEL), "r"(FAR - count),                     \
                   "r"(JOINED > 1 ? (int)((ux)columns.start / Tile::PANEL) : 0), "r"(FAR), "r"(end),                 \
                   "r"(shared_address(&filled)), "l"(policy) : "memory")
            if constexpr (READ_ONCE) FETCH_TILE(".L2::cache_hint", ", %8");
            else FETCH_TILE("", "");
        }
    }
};
