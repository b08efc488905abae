// GEMM on the tensor cores, with extents that only the device knows. A block stays for many tiles. Its last FETCHERS
// threads load the operands through a ring, and run ahead into the next tile. Each other warp multiplies 16 rows. Where fetching
// takes long, several TEAMS of so many threads take turns at the steps.

// The loader for these `rows` of the left operand. If those ARE_LINES that are looked up, that is done once for all steps.
template <int FETCHERS, int HEIGHT, bool ARE_LINES, class Loader, class T>
__device__ const Loader& loader_of(const Loader& loader, Matrix<const T>, Span) { return loader; }
template <int FETCHERS, int HEIGHT, bool ARE_LINES, class Find, class T>
__device__ __forceinline__ auto loader_of(const LookupLoader<Find>& loader, Matrix<const T> matrix, Span rows) {
    if constexpr (ARE_LINES) {
        constexpr int APART = FETCHERS / 8, COUNT = (HEIGHT + APART - 1) / APART;
        const int thread = threadIdx.x % FETCHERS;
        const ix row = rows.start + thread / 8 + thread % 8 * APART;
        const T *found[COUNT], *told = thread % 8 < COUNT && row < rows.end ? loader.locate(matrix, row, 0) : nullptr;
#pragma unroll
        for (int i = 0; i < COUNT; i++) found[i] = of_mate(told, i);
        return copy_loader([=](auto, ix, int i) { return found[i]; });
    } else {
        return loader;
    }
}

// A tile is HEIGHT rows by WIDTH columns of each of DOTS products, which share their left operand. A step takes DEPTH
// of the depth, which may lie in several pieces if it HAS_SEGMENTS. SPLITS blocks share the steps of a tile. The tiles of BAND rows of
// tiles run together, and so share the cache. If the right operands are read once, IS_STREAMED, tiles start at different
// depths, and so do not all want the same part of the left one. With EARLY, the right operands are constants, and set out before the
// kernels ahead have ended. The epilogue takes PACK columns at a time, and is repeated in the code if it IS_SHORT.
template <class T, class Out, int DOTS, int HEIGHT, int WIDTH, int DEPTH, bool LEFT_K_MAJOR, bool RIGHT_K_MAJOR, bool HAS_SEGMENTS, int FETCHERS,
          int TEAMS, int STAGES, int SPLITS, int BAND, bool IS_STREAMED, bool EARLY, int PACK, bool IS_SHORT>
struct TiledGemm {
    static constexpr int WARPS = (THREADS - TEAMS * FETCHERS) / 32, COLUMNS = DOTS * WIDTH;

    // A warpgroup multiplies 64 rows even if fewer are loaded. It then reads on into the right tile, and drops those sums.
    struct Stage {
        Tile<T, LEFT_K_MAJOR ? HEIGHT : DEPTH, LEFT_K_MAJOR ? DEPTH : HEIGHT> left;
        Tile<T, RIGHT_K_MAJOR ? COLUMNS : DEPTH, RIGHT_K_MAJOR ? DEPTH : COLUMNS> right;
    };
    struct Job : Part {
        ix tile, split, column, each, segments;
        Span steps;

        __device__ ix segment(ix step) const { return HAS_SEGMENTS ? (ux)step / each : 0; }
        __device__ Span depth_at(ix step) const {
            const ix own = step - segment(step) * each;
            return {depth.start + (IS_STREAMED ? (ix)((ux)(own + tile * 3) % each) : own) * DEPTH, depth.end};
        }
    };

    // The fetchers find each job, and hand it on through a ring of its own.
    struct Room {
        Stage stages[STAGES];
        Job jobs[2];
        RingBarriers<STAGES> of_stages;
        RingBarriers<2> of_jobs;
    };

    template <class Parts> static __device__ __forceinline__ Job find(Parts& parts, ix columns, ix segments, ix number) {
        const ux down = parts.count(HEIGHT), across = pieces(columns, WIDTH), tiles = down * across;
        if ((ux)number >= tiles * SPLITS) return {{-1}};
        const ux tile = SPLITS > 1 ? (ux)number % tiles : number;
        const ux top = tile / (across * BAND) * BAND, place = tile - top * across, height = least(BAND, down - top);
        const Part part = parts.find(HEIGHT, top + place % height);
        const ix each = pieces(part.depth.end - part.depth.start, DEPTH), split = SPLITS > 1 ? (ux)number / tiles : 0;
        const ix share = pieces(each * segments, SPLITS);
        return {part, (ix)tile, split, (ix)(place / height) * WIDTH, each, segments, {split * share, least((split + 1) * share, each * segments)}};
    }

    template <bool K_MAJOR, int ROWS, class Loader, class Tile>
    static __device__ __forceinline__ void fetch(const Loader& loader, Tile& tile, int first, Matrix<const T> matrix, Span rows,
                                                 Span depth, Barrier& filled) {
        if constexpr (K_MAJOR) loader.template fetch<FETCHERS, ROWS, DEPTH>(tile, first, 0, matrix, rows, depth, filled);
        else loader.template fetch<FETCHERS, DEPTH, ROWS>(tile, 0, first, matrix, depth, rows, filled);
    }

    // Gives the sums of all splits to the warp that ends last, which adds them in a fixed order.
    static __device__ __forceinline__ bool merge(Sums<COLUMNS>& sums, const Job& job, int warp, unsigned* counters, float* shares) {
        constexpr int PACKS = COLUMNS / 8, USED = (HEIGHT + 15) / 16;
        const auto share = [&](int split) { return (float4*)shares + ((job.tile * USED + warp) * SPLITS + split) * PACKS * 32 + threadIdx.x % 32; };
#pragma unroll
        for (int p = 0; p < PACKS; p++) share(job.split)[p * 32] = {sums[4 * p], sums[4 * p + 1], sums[4 * p + 2], sums[4 * p + 3]};
        __syncwarp();
        if (!__any_sync(~0u, threadIdx.x % 32 == 0 && count_arrival(counters + job.tile * USED + warp, SPLITS))) return false;
        __syncwarp();
        sums = {};
#pragma unroll(PACKS > 8 ? 1 : 16 / PACKS)
        for (int split = 0; split < SPLITS; split++)
#pragma unroll
            for (int p = 0; p < PACKS; p++) {
                const float4 part = __ldcg(share(split) + p * 32);
                sums[4 * p] += part.x, sums[4 * p + 1] += part.y, sums[4 * p + 2] += part.z, sums[4 * p + 3] += part.w;
            }
        return true;
    }

    // Calls `start` for COUNT numbers from `first` on, and only then `end` for each with what that gave.
    template <int COUNT, class Start, class End> static __device__ __forceinline__ void overlap(int first, Start start, End end) {
        if constexpr (COUNT > 0) {
            const auto started = start(first);
            overlap<COUNT - 1>(first + 1, start, end);
            end(first, started);
        }
    }

    // A lane finishes runs of 8 neighbouring columns, in two rows. The loads for AHEAD runs come before any of their stores.
    template <class Epilogue>
    static __device__ __forceinline__ void finish(Sums<COLUMNS>& sums, const Part& own, ix first_column, ix columns, Epilogue epilogue) {
        constexpr int RUNS = (WIDTH + 31) / 32 * 2, MOST_AHEAD = !IS_SHORT ? 2 : sizeof(Out) == 2 ? 8 : 4;
        constexpr int AHEAD = RUNS % MOST_AHEAD == 0 ? MOST_AHEAD : RUNS < MOST_AHEAD ? RUNS : RUNS <= 2 * MOST_AHEAD ? RUNS / 2 : 2;
        const auto row = [&](int run) { return own.rows.start + sums.row(run % 2 * 2); };
        const auto place = [&](int run) -> int { return run / 2 * 32 + threadIdx.x % 4 * 8; };
        const auto start = [&](int run, int e = 0) {
            return epilogue(own.batch, least(row(run), own.rows.end - 1), least(first_column + place(run) + e, columns - PACK));
        };
        const auto pack = [&](int run, int dot) {
            Sums<32> part;
#pragma unroll
            for (int i = 0; i < WIDTH / 2; i++)
                if (i / 16 == run / 2) part[i % 16] = sums[dot * WIDTH / 2 + i];
            return part.template pack<Out>(0, run % 2);
        };
        // Rounding all sums first frees registers for the loads.
        Vectorised<Out, 8> packs[IS_SHORT ? RUNS : 1][DOTS];
#pragma unroll
        for (int i = 0; i < IS_SHORT * RUNS * DOTS; i++) packs[i / DOTS][i % DOTS] = pack(i / DOTS, i % DOTS);
        const auto end = [&](int run, const auto& started) {
#pragma unroll
            for (int dot = 0; dot < !IS_SHORT * DOTS; dot++) packs[0][dot] = pack(run, dot);
#pragma unroll
            for (int e = 0; e < 8; e += PACK)
                if (row(run) < own.rows.end && place(run) < WIDTH && first_column + place(run) + e < columns)
                    (e == 0 ? started : start(run, e))([&](int dot, int at) { return widen(packs[IS_SHORT * run][dot][e + at]); });
        };
#pragma unroll(IS_SHORT ? 8 : 1)
        for (int round = 0; round < RUNS / AHEAD; round++) overlap<AHEAD>(round * AHEAD, start, end);
    }

    template <class Steps, class Parts, class Epilogue>
    static __device__ __forceinline__ void multiply(Room& room, Steps steps, int warp, const Parts& parts, ix columns,
                                                    unsigned* counters, float* shares, Epilogue epilogue) {
        const int mma_row = warp * 16 / MMA_ROWS * MMA_ROWS;
        for (Ring<2, false> jobs = {room.of_jobs};;) {
            const unsigned slot = jobs.take();
            const Job job = room.jobs[slot];
            jobs.release(slot);
            if (job.batch < 0) return;
            if (job.rows.start + mma_row >= job.rows.end) {
                for (ix step = job.steps.start; step < job.steps.end; step++) steps.release(steps.take());
                continue;
            }
            Sums<COLUMNS> sums = {};
            unsigned last;
#pragma unroll 1
            for (ix step = job.steps.start; step < job.steps.end; step++) {
                const unsigned stage = steps.take();
                start_mma<DEPTH, true>(sums, operand<LEFT_K_MAJOR>(room.stages[stage].left, mma_row),
                                       operand<RIGHT_K_MAJOR>(room.stages[stage].right));
                await_mma<1>();
                if (step > job.steps.start) steps.release(last);
                last = stage;
            }
            await_mma<0>(sums);
            if (job.steps.start < job.steps.end) steps.release(last);
            const Part own = parts.from(job, warp * 16);
            if (warp * 16 >= HEIGHT || own.rows.start >= own.rows.end) continue;
            if (SPLITS == 1 || merge(sums, job, warp, counters, shares)) finish(sums, own, job.column, columns, epilogue);
        }
    }

    //   left(batch, segment)          is the left operand, as a `Matrix` of its contiguous lines
    //   right(dot, batch, segment)    is a right one
    //   epilogue(batch, row, column)  loads what PACK results need besides their sums, and gives the function that stores them
    template <class Parts, class LeftLoader, class Left, class RightLoader, class Right, class Epilogue>
    static __device__ __forceinline__ void run(ix block, ix blocks, Parts parts, ix columns, ix segments, char* shared,
                                               unsigned* counters, float* shares, LeftLoader left_loader, Left left,
                                               const RightLoader (&right_loaders)[DOTS], Right right, Epilogue epilogue) {
        Room& room = *(Room*)shared;
        static_assert(sizeof room <= STAGE_BYTES);
        Ring<STAGES, LeftLoader::COPIES || RightLoader::COPIES> steps = {room.of_stages};
        const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), used_warps = (HEIGHT + MMA_ROWS - 1) / MMA_ROWS * (MMA_ROWS / 16);
        room.of_stages.start(FETCHERS / 32, used_warps), room.of_jobs.start(TEAMS * FETCHERS / 32, used_warps);
        show_writes();
        __syncthreads();
        if (!EARLY || warp < WARPS) await_earlier_kernels();
        if (warp < used_warps) multiply(room, steps, warp, parts, columns, counters, shares, epilogue);
        if (warp < WARPS) return;

        constexpr int SLAB = Parts::SLAB;
        Job job = find(parts, columns, segments, block);
        const auto fetch_right = [&](unsigned stage, ix step) {
            const auto matrix = [&](int dot) { return right(dot, job.batch, job.segment(step)); };
            const Span depth = job.depth_at(step);
            if constexpr (IS_PACKED<RightLoader>) {
                const auto start = [&](int dot) { return right_loaders[dot].template start<FETCHERS, WIDTH, DEPTH>(matrix(dot), {job.column, columns}, depth); };
                overlap<DOTS>(0, start, [&](int dot, const auto& widen) { widen(room.stages[stage].right, dot * WIDTH); });
                show_writes();
            } else {
#pragma unroll
                for (int dot = 0; dot < DOTS; dot++)
                    fetch<RIGHT_K_MAJOR, WIDTH>(right_loaders[dot], room.stages[stage].right, dot * WIDTH, matrix(dot), {job.column, columns},
                                                depth, room.of_stages.filled[stage]);
            }
        };
        const int team = TEAMS > 1 ? (warp - WARPS) / (FETCHERS / 32) : 0;
        // With more at work, one could take a round of the ring for another.
        constexpr int BUSY = TEAMS < STAGES ? TEAMS : STAGES;
        int ahead = 0, turn = 0;
        if constexpr (EARLY) {
#pragma unroll 1
            for (; job.batch >= 0 && ahead < least(STAGES, job.steps.end - job.steps.start); ahead++)
                if (ahead % BUSY == team) fetch_right(ahead, job.steps.start + ahead);
            await_earlier_kernels();
        }
        for (Ring<2, false> jobs = {room.of_jobs};; job = find(parts, columns, segments, block += blocks), ahead = 0) {
            jobs.await_empty();
            if (threadIdx.x == THREADS - FETCHERS) room.jobs[jobs.stage] = job;
            jobs.publish();
            if (job.batch < 0) break;
            const auto loader = loader_of<FETCHERS, HEIGHT, LEFT_K_MAJOR && !HAS_SEGMENTS && !SLAB>(left_loader, left(job.batch, 0), job.rows);
            const Part of_lane = parts.from(job, threadIdx.x % FETCHERS * SLAB);
#pragma unroll 1
            for (ix step = job.steps.start; step < job.steps.end; step++) {
                if (turn++ % BUSY != team) {
                    steps.advance();
                    continue;
                }
                Barrier& filled = steps.await_empty();
                if (step >= job.steps.start + ahead) fetch_right(steps.stage, step);
                auto& tile = room.stages[steps.stage].left;
                const auto matrix = [&](const Part& part) { return left(part.batch, job.segment(step)); };
                if constexpr (SLAB == 0) {
                    fetch<LEFT_K_MAJOR, HEIGHT>(loader, tile, 0, matrix(job), job.rows, job.depth_at(step), filled);
                } else if constexpr (LeftLoader::COPIES) {
#pragma unroll 1
                    for (int first = 0; first < HEIGHT; first += SLAB) {
                        const Part slab = parts.from(job, first);
                        fetch<true, SLAB>(loader, tile, first, matrix(slab), slab.rows, job.depth_at(step), filled);
                    }
                } else if (const int first = threadIdx.x % FETCHERS * SLAB; first < HEIGHT) {
                    loader.template fetch_alone<SLAB, DEPTH>(tile, first, 0, matrix(of_lane), of_lane.rows, job.depth_at(step), filled);
                }
                steps.publish();
            }
        }
        trigger_dependent_launch();
        await_copies();
    }
};
