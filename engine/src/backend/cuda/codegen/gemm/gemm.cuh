// GEMM on the tensor cores, with extents that only the device knows. A block stays for many tiles. Its last FETCHERS
// threads load the operands through a ring, and run ahead into the next tile. Each other warp multiplies 16 rows.

// The part of a product that one tile is in.
struct Part {
    // Past the last tile, it is -1.
    ix batch;
    // From the tile's first row to the end of its group, and the group's part of the depth.
    Span rows, depth;
};

// A batch of products of equal extents.
struct EvenParts {
    ix batches, rows, depth;

    __device__ ix count(int height) const { return batches * pieces(rows, height); }
    __device__ Part find(int height, ix number) const {
        const ux down = pieces(rows, height);
        return {(ix)(number / down), {(ix)(number % down) * height, rows}, {0, depth}};
    }
};

// `span(g)` gives the part of the depth that group `g` has.
template <class Spans> struct GroupsOfDepth : EvenParts {
    Spans span;

    __device__ Part find(int height, ix number) const {
        const Part part = EvenParts::find(height, number);
        return {part.batch, part.rows, span(part.batch)};
    }
};

// `span(g)` gives the rows of group `g`. A whole warp counts through their tiles.
template <class Spans> struct GroupsOfRows : EvenParts {
    Spans span;

    __device__ ix count(int height) const { return batches > 0 ? least(rows, pieces(rows, height) + batches - 1) : 0; }
    __device__ Part find(int height, ix wanted) const {
        const int lane = threadIdx.x % 32;
        Part found = {-1};
#pragma unroll 4
        for (ix first = 0; first < batches; first += 32) {
            const Span own = span(least(first + lane, batches - 1));
            const ix tiles = first + lane < batches ? pieces(own.end - own.start, height) : 0;
            ix so_far = tiles;
#pragma unroll
            for (int gap = 1; gap < 32; gap *= 2) {
                const ix earlier = __shfl_up_sync(~0u, so_far, gap);
                if (lane >= gap) so_far += earlier;
            }
            const int finder = __ffs(__ballot_sync(~0u, so_far - tiles <= wanted && wanted < so_far)) - 1;
            const auto tell = [&](ix value) { return __shfl_sync(~0u, value, finder); };
            if (finder >= 0)
                found = {first + finder, {tell(own.start + (wanted - (so_far - tiles)) * height), tell(own.end)}, {0, depth}};
            wanted -= __shfl_sync(~0u, so_far, 31);
        }
        return found;
    }
};

// The loader for these `rows` of the left operand. If those ARE_LINES that are looked up, that is done once for all steps.
template <int FETCHERS, int HEIGHT, bool ARE_LINES, class Loader, class T>
__device__ const Loader& loader_of(const Loader& loader, Matrix<const T>, Span) { return loader; }
template <int FETCHERS, int HEIGHT, bool ARE_LINES, class Find, class T>
__device__ __forceinline__ auto loader_of(const LookupLoader<Find>& loader, Matrix<const T> matrix, Span rows) {
    if constexpr (ARE_LINES) {
        constexpr int APART = FETCHERS / 8, COUNT = (HEIGHT + APART - 1) / APART;
        const T* found[COUNT];
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const ix row = rows.start + threadIdx.x % FETCHERS / 8 + i * APART;
            found[i] = rows.start < rows.end ? loader.locate(matrix, least(row, rows.end - 1), i) : nullptr;
        }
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
          int STAGES, int SPLITS, int BAND, bool IS_STREAMED, bool EARLY, int PACK, bool IS_SHORT>
struct TiledGemm {
    static constexpr int WARPS = (THREADS - FETCHERS) / 32, COLUMNS = DOTS * WIDTH;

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

    template <class Parts> static __device__ __forceinline__ Job find(const Parts& parts, ix columns, ix segments, ix number) {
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

    // Each lane finishes 8 neighbouring columns of two rows at a time. The loads for both come before any store.
    template <class Epilogue>
    static __device__ __forceinline__ void finish(Sums<COLUMNS>& sums, const Job& job, ix first_row, ix columns, Epilogue epilogue) {
#pragma unroll(IS_SHORT ? 8 : 1)
        for (int first = 0; first < WIDTH; first += 32) {
            const int own = first + threadIdx.x % 4 * 8;
            const ix column = job.column + own, end = own < WIDTH ? columns : 0, rows[2] = {first_row + sums.row(0), first_row + sums.row(2)};
            const auto start = [&](int h, int e) { return epilogue(job.batch, least(rows[h], job.rows.end - 1), least(column + e, columns - PACK)); };
            const decltype(start(0, 0)) firsts[2] = {start(0, 0), start(1, 0)};
            Sums<32> parts[DOTS];
#pragma unroll
            for (int i = 0; i < DOTS * WIDTH / 2; i++)
                if (i % (WIDTH / 2) / 16 * 32 == first) parts[i / (WIDTH / 2)][i % (WIDTH / 2) % 16] = sums[i];
#pragma unroll
            for (int h = 0; h < 2; h++) {
                Vectorised<Out, 8> packs[DOTS];
#pragma unroll
                for (int dot = 0; dot < DOTS; dot++) packs[dot] = parts[dot].template pack<Out>(0, h);
#pragma unroll
                for (int e = 0; e < 8; e += PACK)
                    if (rows[h] < job.rows.end && column + e < end)
                        (e == 0 ? firsts[h] : start(h, e))([&](int dot, int at) { return widen(packs[dot][e + at]); });
            }
        }
    }

    template <class Steps, class Epilogue>
    static __device__ __forceinline__ void multiply(Room& room, Steps steps, int warp, ix columns, unsigned* counters, float* shares,
                                                    Epilogue epilogue) {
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
            const ix first_row = job.rows.start + warp * 16;
            if (warp * 16 >= HEIGHT || first_row >= job.rows.end) continue;
            if (SPLITS == 1 || merge(sums, job, warp, counters, shares)) finish(sums, job, first_row, columns, epilogue);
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
        room.of_stages.start(FETCHERS / 32, used_warps), room.of_jobs.start(FETCHERS / 32, used_warps);
        show_writes();
        __syncthreads();
        if (!EARLY || warp < WARPS) await_earlier_kernels();
        if (warp < used_warps) multiply(room, steps, warp, columns, counters, shares, epilogue);
        if (warp < WARPS) return;

        Job job = find(parts, columns, segments, block);
        const auto fetch_right = [&](unsigned stage, ix step) {
#pragma unroll
            for (int dot = 0; dot < DOTS; dot++)
                fetch<RIGHT_K_MAJOR, WIDTH>(right_loaders[dot], room.stages[stage].right, dot * WIDTH,
                                            right(dot, job.batch, job.segment(step)), {job.column, columns}, job.depth_at(step),
                                            room.of_stages.filled[stage]);
        };
        int ahead = 0;
        if constexpr (EARLY) {
#pragma unroll 1
            for (; job.batch >= 0 && ahead < least(STAGES, job.steps.end - job.steps.start); ahead++)
                fetch_right(ahead, job.steps.start + ahead);
            await_earlier_kernels();
        }
        for (Ring<2, false> jobs = {room.of_jobs};; job = find(parts, columns, segments, block += blocks), ahead = 0) {
            jobs.await_empty();
            if (threadIdx.x == THREADS - FETCHERS) room.jobs[jobs.stage] = job;
            jobs.publish();
            if (job.batch < 0) break;
            const auto loader = loader_of<FETCHERS, HEIGHT, LEFT_K_MAJOR && !HAS_SEGMENTS>(left_loader, left(job.batch, 0), job.rows);
#pragma unroll 1
            for (ix step = job.steps.start; step < job.steps.end; step++) {
                Barrier& filled = steps.await_empty();
                if (step >= job.steps.start + ahead) fetch_right(steps.stage, step);
                fetch<LEFT_K_MAJOR, HEIGHT>(loader, room.stages[steps.stage].left, 0, left(job.batch, job.segment(step)), job.rows,
                                            job.depth_at(step), filled);
                steps.publish();
            }
        }
        trigger_dependent_launch();
        await_copies();
    }
};
