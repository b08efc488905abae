// Attention and its gradients on the tensor cores. Each warp keeps 16 own rows in registers, and the block's warps pass
// over the others together, OTHERS at a time through shared memory. Scores exist only in registers.

// A warp's 16 rows of half floats, as left operands.
template <class T, int WIDTH> struct OwnRows {
    unsigned blocks[WIDTH / 16][4];

    // Rows outside `live` are zeros.
    __device__ void read(Matrix<const T> matrix, ix first_row, Span live) {
        const int lane = threadIdx.x % 32;
#pragma unroll
        for (int i = 0; i < WIDTH / 4; i++) {
            const ix row = first_row + lane / 4 + i % 2 * 8;
            const bool is_live = row >= live.start && row < live.end;
            blocks[i / 4][i % 4] = is_live ? *(const unsigned*)matrix.at(row, i / 2 * 8 + lane % 4 * 2) : 0;
        }
    }
};

// Rows of the others. Their padding spreads a column over all banks.
template <class T, int WIDTH, int OTHERS> struct alignas(16) OtherRows {
    T rows[OTHERS][WIDTH + 8];

    // Rows from `end` on are zeros.
    __device__ void fetch(Matrix<const T> matrix, ix first_row, ix end) {
#pragma unroll
        for (int start = 0; start < OTHERS * WIDTH / 8; start += THREADS) {
            const int pack = start + threadIdx.x, row = pack / (WIDTH / 8), column = pack % (WIDTH / 8) * 8;
            const T* const from = matrix.at(least(first_row + row, end - 1), column);
            if (row < OTHERS) start_copy<16>(&rows[row][column], from, first_row + row < end);
        }
    }
};

// A warp's 16 rows of sums. A lane has those for which `row(i)` and `column(i)` hold.
template <int WIDTH> struct Sums {
    static constexpr int COUNT = WIDTH / 2;
    float blocks[WIDTH / 8][4] = {};

    __device__ float& operator[](int i) { return blocks[i / 4][i % 4]; }
    // Which of a lane's two rows.
    static __device__ int half(int i) { return i / 2 % 2; }
    static __device__ int row(int i) { return threadIdx.x % 32 / 4 + half(i) * 8; }
    static __device__ int column(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

    // Adds the product of each own row with each other row.
    template <class T, int DEPTH>
    __device__ void add_dots(const OwnRows<T, DEPTH>& own, const OtherRows<T, DEPTH, WIDTH>& others) {
        const int lane = threadIdx.x % 32;
#pragma unroll
        for (int d = 0; d < DEPTH / 16; d++)
#pragma unroll
            for (int n = 0; n < WIDTH / 16; n++) {
                unsigned right[4];
                load_four<false>(right, &others.rows[n * 16 + lane / 16 * 8 + lane % 8][d * 16 + lane / 8 % 2 * 8]);
                multiply<T>(blocks[2 * n], own.blocks[d], right);
                multiply<T>(blocks[2 * n + 1], own.blocks[d], right + 2);
            }
    }

    // Adds the other rows, each times its weight as a half float.
    template <class T, int OTHERS>
    __device__ void add_mix(Sums<OTHERS>& weights, const OtherRows<T, WIDTH, OTHERS>& others) {
        const int lane = threadIdx.x % 32;
#pragma unroll
        for (int d = 0; d < OTHERS / 16; d++) {
            unsigned left[4];
#pragma unroll
            for (int i = 0; i < 4; i++) left[i] = pair_of<T>(weights[d * 8 + i * 2], weights[d * 8 + i * 2 + 1]);
#pragma unroll
            for (int n = 0; n < WIDTH / 16; n++) {
                unsigned right[4];
                load_four<true>(right, &others.rows[d * 16 + lane % 16][n * 16 + lane / 16 * 8]);
                multiply<T>(blocks[2 * n], left, right);
                multiply<T>(blocks[2 * n + 1], left, right + 2);
            }
        }
    }

    // Writes the rows below `end`, each times its factor.
    template <class T>
    __device__ void write(Matrix<T> out, ix first_row, ix end, int first_column, const float (&factors)[2]) {
#pragma unroll
        for (int i = 0; i < COUNT; i += 2)
            if (first_row + row(i) < end)
                *(unsigned*)out.at(first_row + row(i), first_column + column(i)) =
                    pair_of<T>((*this)[i] * factors[half(i)], (*this)[i + 1] * factors[half(i)]);
    }
};

template <class T, int KEY, int VALUE, int OTHERS> struct Stage {
    OtherRows<T, KEY, OTHERS> first;
    OtherRows<T, VALUE, OTHERS> second;
    float log_sums[OTHERS], dots[OTHERS];

    template <Part PART, class Operands> __device__ void fetch(const Operands& head, ix first_row, ix end) {
        constexpr bool BY_KEY = PART == Part::OfKeys;
        first.fetch(BY_KEY ? head.q : head.k, first_row, end);
        if (PART != Part::LogSums) second.fetch(BY_KEY ? head.of_out : head.v, first_row, end);
        if (BY_KEY && threadIdx.x < OTHERS) {
            const ix query = first_row + threadIdx.x;
            start_copy<4>(log_sums + threadIdx.x, head.log_sums.at(least(query, end - 1)), query < end);
            start_copy<4>(dots + threadIdx.x, head.dots.at(least(query, end - 1)), query < end);
        }
    }
};

// The softmax so far of a lane's two rows, in powers of two. Each of a row's four lanes has a part of its total.
struct RunningSoftmax {
    float tops[2] = {-3e38f, -3e38f}, totals[2] = {};

    // Turns more scores into weights, and gives the factors that earlier weights need to match them.
    template <int OTHERS> __device__ void advance(Sums<OTHERS>& scores, float (&fades)[2]) {
        float raised[2] = {tops[0], tops[1]};
#pragma unroll
        for (int i = 0; i < scores.COUNT; i++) raised[scores.half(i)] = fmaxf(raised[scores.half(i)], scores[i]);
#pragma unroll
        for (int h = 0; h < 2; h++) {
            raised[h] = combine<4>(raised[h], [](float a, float b) { return fmaxf(a, b); }, nullptr);
            fades[h] = power_of_two(tops[h] - raised[h]);
            tops[h] = raised[h];
            totals[h] *= fades[h];
        }
#pragma unroll
        for (int i = 0; i < scores.COUNT; i++)
            totals[scores.half(i)] += scores[i] = power_of_two(scores[i] - tops[scores.half(i)]);
    }

    __device__ float total(int h) const {
        return combine<4>(totals[h], [](float a, float b) { return a + b; }, nullptr);
    }
};

template <class T, int KEY, int VALUE, Part PART, int OTHERS, class Find>
__device__ __forceinline__ void attend_in_tiles(ix heads, Lengths lengths, float scale, Find find, char* shared) {
    constexpr bool BY_KEY = PART == Part::OfKeys, BACKWARD = BY_KEY || PART == Part::OfQueries;
    constexpr int OWN = THREADS / 32 * 16;
    constexpr float LOG2_E = 1.4426950408889634f;
    Stage<T, KEY, VALUE, OTHERS>* const stages = (Stage<T, KEY, VALUE, OTHERS>*)shared;
    const ix rows = BY_KEY ? lengths.keys : lengths.queries, tiles = pieces(rows, OWN);
    await_earlier_kernels();

    for (ix job = blockIdx.x; job < heads * tiles; job += gridDim.x) {
        const auto head = find(job / tiles);
        // Of a head's tiles, those that meet the most others start first.
        const ix tile = (BY_KEY ? job % tiles : tiles - 1 - job % tiles) * OWN, own = tile + threadIdx.x / 32 * 16;
        const Span others = lengths.met<BY_KEY>({tile, tile + OWN}, head.first_key);
        const Span needed = lengths.met<BY_KEY>({own, own + 16}, head.first_key);
        const Span live = {BY_KEY ? head.first_key : 0, rows};
        __syncthreads();
        if (others.start < others.end) stages[0].template fetch<PART>(head, others.start, others.end);

        OwnRows<T, KEY> own_first;
        OwnRows<T, VALUE> own_second;
        own_first.read(BY_KEY ? head.k : head.q, own, live);
        if (BACKWARD) own_second.read(BY_KEY ? head.v : head.of_out, own, live);
        float log_sums[2] = {}, dots[2] = {};
#pragma unroll
        for (int h = 0; h < 2; h++) {
            const ix query = own + Sums<OTHERS>::row(2 * h);
            if (PART == Part::OfQueries && query < rows)
                log_sums[h] = *head.log_sums.at(query), dots[h] = *head.dots.at(query);
        }
        Sums<KEY> mixed_first;
        Sums<VALUE> mixed_second;
        RunningSoftmax softmax;

        int turn = 0;
        for (ix other = others.start; other < others.end; other += OTHERS, turn ^= 1) {
            await_copies();
            __syncthreads();
            if (other + OTHERS < others.end) stages[turn ^ 1].template fetch<PART>(head, other + OTHERS, others.end);
            if (other >= needed.end || other + OTHERS <= needed.start) continue;

            const auto& stage = stages[turn];
            const auto sees = [&](int row, int column) {
                const ix ours = own + row, theirs = other + column;
                return lengths.sees(BY_KEY ? theirs : ours, BY_KEY ? ours : theirs, head.first_key);
            };
            Sums<OTHERS> scores;
            scores.add_dots(own_first, stage.first);
#pragma unroll
            for (int i = 0; i < scores.COUNT; i++) scores[i] *= scale * LOG2_E;
            if (!(sees(0, 0) && sees(0, OTHERS - 1) && sees(15, 0) && sees(15, OTHERS - 1))) {
#pragma unroll
                for (int i = 0; i < scores.COUNT; i++)
                    if (!sees(scores.row(i), scores.column(i))) scores[i] = __uint_as_float(0xff800000);
            }
            if constexpr (BACKWARD) {
                Sums<OTHERS> slopes;
                slopes.add_dots(own_second, stage.second);
#pragma unroll
                for (int i = 0; i < scores.COUNT; i++) {
                    const int h = scores.half(i), column = scores.column(i);
                    scores[i] = power_of_two(scores[i] - LOG2_E * (BY_KEY ? stage.log_sums[column] : log_sums[h]));
                    slopes[i] = scores[i] * (slopes[i] - (BY_KEY ? stage.dots[column] : dots[h]));
                }
                mixed_first.add_mix(slopes, stage.first);
            } else {
                float fades[2];
                softmax.advance(scores, fades);
#pragma unroll
                for (int i = 0; i < mixed_second.COUNT; i++) mixed_second[i] *= fades[mixed_second.half(i)];
            }
            if (BY_KEY || PART == Part::Output) mixed_second.add_mix(scores, stage.second);
        }

        if constexpr (BACKWARD) {
            mixed_first.write(head.out, own, rows, 0, {scale, scale});
            if (BY_KEY) mixed_second.write(head.out, own, rows, KEY, {1, 1});
        } else if constexpr (PART == Part::Output) {
            const auto share = [](float total) { return total == 0 ? 0 : 1 / total; };
            mixed_second.write(head.out, own, rows, 0, {share(softmax.total(0)), share(softmax.total(1))});
        } else {
#pragma unroll
            for (int h = 0; h < 2; h++) {
                const float total = softmax.total(h);
                const ix query = own + Sums<OTHERS>::row(2 * h);
                if (threadIdx.x % 4 == 0 && query < rows)
                    *head.out.at(query) = total == 0 ? 0 : (softmax.tops[h] + log2f(total)) / LOG2_E;
            }
        }
    }
}
