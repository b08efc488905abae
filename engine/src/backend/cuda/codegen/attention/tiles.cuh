// Attention and its gradients on the tensor cores. Each warp keeps 16 own rows in registers, and the block's warps pass
// over the others together, OTHERS at a time through a ring of STAGES in shared memory. Scores exist only in registers.

template <class T, int KEY, int VALUE, int OTHERS> struct Stage {
    OtherRows<T, KEY, OTHERS> first;
    OtherRows<T, VALUE, OTHERS> second;
    float logsumexps[OTHERS], dots[OTHERS];

    // Rows from `end` on are zeros.
    template <bool BY_KEY, class Operands> __device__ void fetch(const Operands& head, ix first_row, ix end) {
        fetch_rows(first, BY_KEY ? head.q : head.k, first_row, end);
        fetch_rows(second, BY_KEY ? head.of_out : head.v, first_row, end);
        if (BY_KEY && threadIdx.x < OTHERS) {
            const ix query = first_row + threadIdx.x;
            start_copy<4>(logsumexps + threadIdx.x, head.logsumexps.at(query), query < end);
            start_copy<4>(dots + threadIdx.x, head.dots.at(query), query < end);
        }
    }

    template <int WIDTH>
    static __device__ void fetch_rows(OtherRows<T, WIDTH, OTHERS>& rows, Matrix<const T> matrix, ix first_row, ix end) {
#pragma unroll
        for (int start = 0; start < OTHERS * WIDTH / 8; start += THREADS) {
            const unsigned pack = start + threadIdx.x % THREADS, row = pack / (WIDTH / 8), column = pack % (WIDTH / 8) * 8;
            const T* const from = matrix.at(row, column) + first_row * (i64)matrix.row_step;
            if (row < OTHERS) start_copy<16>(rows.pack(row, column), from, (ix)row < end - first_row);
        }
    }
};

// The softmax so far of a lane's two rows, in powers of two. Each of a row's four lanes has a part of its total.
struct RunningSoftmax {
    float tops[2] = {-3e38f, -3e38f}, totals[2] = {};

    // Turns more scores, times a positive `factor`, into weights. Gives the factors that earlier weights need to match.
    template <int OTHERS> __device__ void advance(Sums<OTHERS>& scores, float factor, float (&fades)[2]) {
        float highest[2] = {scores[0], scores[2]};
#pragma unroll
        for (int i = 0; i < scores.COUNT; i++) highest[scores.half(i)] = fmaxf(highest[scores.half(i)], scores[i]);
#pragma unroll
        for (int h = 0; h < 2; h++) {
            const float own = combine<4>(highest[h], [](float a, float b) { return fmaxf(a, b); }, nullptr);
            const float raised = fmaxf(tops[h], own * factor);
            fades[h] = power_of_two(tops[h] - raised);
            tops[h] = raised;
            totals[h] *= fades[h];
        }
#pragma unroll
        for (int i = 0; i < scores.COUNT; i++)
            totals[scores.half(i)] += scores[i] = power_of_two(fmaf(scores[i], factor, -tops[scores.half(i)]));
    }

    __device__ float total(int h) const {
        return combine<4>(totals[h], [](float a, float b) { return a + b; }, nullptr);
    }
};

template <class T, int KEY, int VALUE, FlashPass PASS, int OTHERS, int STAGES, int TOGETHER, class Find>
__device__ __forceinline__ void attend_in_tiles(ix heads, Lengths lengths, float scale, Find find, char* shared) {
    constexpr bool BY_KEY = PASS == FlashPass::DkDv, BACKWARD = PASS != FlashPass::Forward;
    constexpr int OWN = THREADS / 32 * 16, AHEAD = STAGES - 1;
    constexpr float LOG2_E = 1.4426950408889634f;
    Stage<T, KEY, VALUE, OTHERS>* const stages = (Stage<T, KEY, VALUE, OTHERS>*)shared;
    const ix rows = BY_KEY ? lengths.keys : lengths.queries, tiles = pieces(rows, OWN);
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    const float factor = scale > 0 ? scale * LOG2_E : 1;
    await_earlier_kernels();

    for (ix job = blockIdx.x; job < heads * tiles; job += gridDim.x) {
        // Of the tiles of TOGETHER heads, those that meet the most others start first.
        const ix first_head = job / tiles / TOGETHER * TOGETHER, mates = least(TOGETHER, heads - first_head);
        const ix place = job - first_head * tiles, tile = (BY_KEY ? place / mates : tiles - 1 - place / mates) * OWN;
        const auto head = find(first_head + place % mates);
        const ix own = tile + warp * 16, mma_start = tile + warp * 16 / MMA_ROWS * MMA_ROWS;
        const Span others = lengths.met<BY_KEY>({tile, tile + OWN}, head.first_key);
        const Span needed = lengths.met<BY_KEY>({mma_start, mma_start + MMA_ROWS}, head.first_key);
        const auto met_by = [&](int row) { return lengths.met<BY_KEY>({own + row, own + row + 1}, head.first_key); };
        const Span met_by_all = {met_by(15).start, least(met_by(0).end, met_by(15).end)};
        const Span live = {BY_KEY ? head.first_key : 0, rows};
        const auto fetch = [&](ux step) {
            const ix other = others.start + step * OTHERS;
            if (other < others.end) stages[step % STAGES].template fetch<BY_KEY>(head, other, others.end);
            end_copies();
        };

        OwnRows<T, KEY> own_first;
        OwnRows<T, VALUE> own_second;
        own_first.read(BY_KEY ? head.k : head.q, own, live);
        if (BACKWARD) own_second.read(BY_KEY ? head.v : head.of_out, own, live);
        float logsumexps[2] = {}, dots[2] = {};
#pragma unroll
        for (int h = 0; h < 2; h++) {
            const ix query = own + Sums<OTHERS>::row(2 * h);
            if (PASS == FlashPass::Dq && query < rows)
                logsumexps[h] = *head.logsumexps.at(query), dots[h] = *head.dots.at(query);
        }
        __syncthreads();
#pragma unroll
        for (int step = 0; step < AHEAD; step++) fetch(step);
        Sums<KEY> mixed_first = {};
        Sums<VALUE> mixed_second = {};
        RunningSoftmax softmax;

        ux step = 0;
        for (ix other = others.start; other < others.end; other += OTHERS, step++) {
            await_copies<AHEAD - 1>();
            show_copies();
            __syncthreads();
            if (other >= needed.end || other + OTHERS <= needed.start) {
                fetch(step + AHEAD);
                continue;
            }
            auto& stage = stages[step % STAGES];
            Sums<OTHERS> scores, dp;
            start_dots(scores, own_first, stage.first);
            if (BACKWARD) start_dots(dp, own_second, stage.second);
            fetch(step + AHEAD);
            await_mma<BACKWARD>(scores);

#pragma unroll
            for (int i = 0; i < scores.COUNT; i++) scores[i] *= scale > 0 ? 1 : scale * LOG2_E;
            if (other < met_by_all.start || other + OTHERS > met_by_all.end) {
                const Span spans[2] = {met_by(scores.row(0)), met_by(scores.row(2))};
#pragma unroll
                for (int i = 0; i < scores.COUNT; i++) {
                    const ix first = other + scores.column(0), column = scores.column(i) - scores.column(0);
                    const Span span = spans[scores.half(i)];
                    if (column < span.start - first || column >= span.end - first) scores[i] = __uint_as_float(0xff800000);
                }
            }
            OwnRows<T, OTHERS> weights, of_scores;
            if constexpr (BACKWARD) {
#pragma unroll
                for (int i = 0; i < scores.COUNT; i++) {
                    const float logsumexp = BY_KEY ? stage.logsumexps[scores.column(i)] : logsumexps[scores.half(i)];
                    scores[i] = power_of_two(fmaf(scores[i], factor, -LOG2_E * logsumexp));
                }
                if (BY_KEY) weights.round(scores), start_mix(mixed_second, weights, stage.second);
                await_mma<BY_KEY>(dp);
#pragma unroll
                for (int i = 0; i < scores.COUNT; i++)
                    dp[i] = scores[i] * (dp[i] - (BY_KEY ? stage.dots[scores.column(i)] : dots[scores.half(i)]));
                of_scores.round(dp);
                start_mix(mixed_first, of_scores, stage.first);
                await_mma<0>(mixed_first);
            } else {
                float fades[2];
                softmax.advance(scores, factor, fades);
#pragma unroll
                for (int i = 0; i < mixed_second.COUNT; i++) mixed_second[i] *= fades[mixed_second.half(i)];
                weights.round(scores);
                start_mix(mixed_second, weights, stage.second);
                await_mma<0>(mixed_second);
            }
        }

        if constexpr (BACKWARD) {
            await_mma<0>(mixed_first);
            mixed_first.write(head.out, own, rows, {scale, scale});
            if constexpr (BY_KEY) await_mma<0>(mixed_second), mixed_second.write(head.second, own, rows, {1, 1});
        } else {
            const float totals[2] = {softmax.total(0), softmax.total(1)};
            const auto share = [](float total) { return total == 0 ? 0 : 1 / total; };
            mixed_second.write(head.out, own, rows, {share(totals[0]), share(totals[1])});
#pragma unroll
            for (int h = 0; h < 2; h++) {
                const ix query = own + Sums<OTHERS>::row(2 * h);
                if (head.second.start && threadIdx.x % 4 == 0 && query < rows)
                    *head.second.at(query) = totals[h] == 0 ? UNSEEN : (softmax.tops[h] + log2f(totals[h])) / LOG2_E;
            }
        }
    }
}
