// The large GEMMs of `grouped_tiles.cuh`, on compute capability 9.0. A block stays for many tiles of 128 x 256.
// One warpgroup only fetches, and runs ahead into the next tile. Two warpgroups multiply from shared memory.

// A barrier in shared memory, through which the users of a ring's stage take turns.
struct Turns {
    u64 state;

    __device__ void expect(unsigned arrivals) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    }
    __device__ void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }
    // Arrives once this thread's copies so far have ended.
    __device__ void arrive_after_copies() {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
    }
    // Waits for the end of the round with this parity. Only this block's own warps take part, so the limit of
    // half a minute can be passed only by a fault in this file.
    __device__ void await(unsigned parity) {
        i64 deadline = 0;
        for (unsigned has_ended = 0;;) {
            asm volatile("{ .reg .pred ended; mbarrier.try_wait.parity.shared.b64 ended, [%1], %2; selp.u32 %0, 1, 0, ended; }"
                         : "=r"(has_ended) : "r"(shared_address(this)), "r"(parity) : "memory");
            if (has_ended) return;
            if (deadline == 0) deadline = clock64() + (1ll << 36);
            if (clock64() > deadline) __trap();
        }
    }
};

// Describes 16 of the depth of neighbouring panels. Across the depth, the next panel is 8,192 bytes on.
template <class T, bool ALONG> __device__ u64 describe(const Panel<T, ALONG>& first, int d) {
    return ALONG ? first.from(0, d * 16) : first.from(d * 16, 0) + ((512ull - 64) << 16);
}

template <class T, bool LEFT_ALONG, bool RIGHT_ALONG>
__device__ __forceinline__ void multiply_wide(float* sum, u64 left, u64 right) {
#define SIXTY_FOUR(I) SIXTEEN(I), SIXTEEN(I + 16), SIXTEEN(I + 32), SIXTEEN(I + 48)
#define TEN(D) "%" #D "0, %" #D "1, %" #D "2, %" #D "3, %" #D "4, %" #D "5, %" #D "6, %" #D "7, %" #D "8, %" #D "9, "
#define MULTIPLY_WIDE(TYPE)                                                                                          \
    asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32." TYPE "." TYPE " {" TEN() TEN(1) TEN(2) TEN(3) TEN(4) \
                 TEN(5) TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11) "%120, %121, %122, %123, %124, %125, %126, %127}," \
                 "%128, %129, 1, 1, 1, %130, %131;"                                                                  \
                 : SIXTY_FOUR(0), SIXTY_FOUR(64) : "l"(left), "l"(right), "n"((int)!LEFT_ALONG), "n"((int)!RIGHT_ALONG))
    if constexpr (IS_F16<T>) MULTIPLY_WIDE("f16");
    else MULTIPLY_WIDE("bf16");
}

// A warp's 16 rows pass through `room`, 64 columns at a time, so that each lane stores whole packs.
template <class T> __device__ __forceinline__ void write_in_packs(Sums<256>& sums, T (&room)[16][72], Matrix<T> out, ix rows, ix columns) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int p = 0; p < 4; p++) {
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 32; i += 2)
            *(unsigned*)&room[sums.row(i)][sums.column(i)] = pair_of<T>(sums[32 * p + i], sums[32 * p + i + 1]);
        __syncwarp();
#pragma unroll
        for (int first = 0; first < 16; first += 4) {
            const int row = first + lane / 8, at = lane % 8 * 8;
            if (row < rows && p * 64 + at < columns) *(uint4*)(out.at(row) + p * 64 + at) = *(uint4*)&room[row][at];
        }
    }
}

template <class T, bool BY_DEPTH, bool LEFT_ALONG, bool RIGHT_ALONG, int STAGES, class Spans, class Whole, class Find>
__device__ __forceinline__ void pipelined_gemm(ix groups, Spans span, Whole whole, Find find, char* shared) {
    constexpr int WARPGROUP = 128, HEIGHT = 128, WIDTH = 256;
    struct Ring {
        struct { Panel<T, LEFT_ALONG> left[2]; Panel<T, RIGHT_ALONG> right[4]; } stages[STAGES];
        T rooms[8][16][72];
        Turns filled[STAGES], used[STAGES];
    }& ring = *(Ring*)shared;
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    const ix across = pieces(whole(0).columns, WIDTH), down = pieces(whole(0).rows, HEIGHT);
    if (threadIdx.x < STAGES) ring.filled[threadIdx.x].expect(WARPGROUP), ring.used[threadIdx.x].expect(8);
    __syncthreads();
    await_earlier_kernels();
    trigger_dependent_launch();

    // Moves these to the tile of `job`, if there is one.
    decltype(whole(0)) own;
    ix row, column;
    const auto take = [&](ix job) {
        if (across == 0 || down == 0) return false;
        const Tile tile = find_tile<BY_DEPTH>(groups, span, HEIGHT, down, job / across);
        if (tile.group < 0) return false;
        own = whole(tile.group).template within<BY_DEPTH>(tile.span);
        row = tile.number * HEIGHT, column = job % across * WIDTH;
        return true;
    };
    unsigned turn = 0;
    if (warp >= 8) {
        for (ix job = blockIdx.x; take(job); job += gridDim.x) {
            const LeftRows<T, LEFT_ALONG, 2, WARPGROUP, Find> left_rows(own, whole(0).left, row, find);
            for (ix first = 0; first < own.depth; first += 64, turn++) {
                auto& stage = ring.stages[turn % STAGES];
                ring.used[turn % STAGES].await(turn / STAGES % 2 ^ 1);
#pragma unroll
                for (int t = 0; t < 2; t++)
                    if (row + t * 64 < own.rows) left_rows.fetch(stage.left[t], t, first);
#pragma unroll
                for (int p = 0; p < 4; p++) stage.right[p].template fetch<WARPGROUP>(own.right, column + p * 64, own.columns, first, own.depth);
                ring.filled[turn % STAGES].arrive_after_copies();
            }
        }
        asm volatile("cp.async.wait_all;" ::: "memory");
        return;
    }
    const auto release = [&](unsigned done) {
        __syncwarp();
        if (threadIdx.x % 32 == 0) ring.used[done % STAGES].arrive();
    };
    for (ix job = blockIdx.x; take(job); job += gridDim.x) {
        if (row + warp / 4 * 64 >= own.rows) {
            for (ix first = 0; first < own.depth; first += 64) ring.filled[turn % STAGES].await(turn / STAGES % 2), release(turn++);
            continue;
        }
        Sums<WIDTH> sums = {};
        for (ix first = 0; first < own.depth; first += 64, turn++) {
            auto& stage = ring.stages[turn % STAGES];
            ring.filled[turn % STAGES].await(turn / STAGES % 2);
            show_copies();
            pin(sums);
            wgmma_fence();
#pragma unroll
            for (int d = 0; d < 4; d++)
                multiply_wide<T, LEFT_ALONG, RIGHT_ALONG>(sums.all, describe(stage.left[warp / 4], d), describe(stage.right[0], d));
            wgmma_commit();
            await_mma<1>(sums);
            if (first > 0) release(turn - 1);
        }
        await_mma<0>(sums);
        if (own.depth > 0) release(turn - 1);
        const auto out = own.corner(row + warp * 16, column);
        const ix rows = own.rows - row - warp * 16, columns = own.columns - column;
        if constexpr (sizeof *out.start == sizeof(T)) write_in_packs(sums, ring.rooms[warp], out, rows, columns);
        else sums.write(out, 0, rows, {1, 1}, columns);
    }
}
