// Every pass of flash attention, in any type and at any strides, with a warp for each row.

// A row, spread over the lanes of a warp.
template <class Real, int WIDTH> struct Spread {
    static constexpr int COUNT = WIDTH > 0 ? (WIDTH + 31) / 32 : 1;
    Real parts[COUNT] = {};

    static __device__ int column(int part) { return part * 32 + threadIdx.x % 32; }

    template <class T, class Find = Placed> __device__ void read(Matrix<const T> matrix, ix row, Find find = {}) {
        const T* const start = found_or_zeros(find, matrix.at(row));
#pragma unroll
        for (int p = 0; p < COUNT; p++) parts[p] = column(p) < WIDTH ? widen(start[column(p) * matrix.column_step]) : 0;
    }

    template <class T> __device__ void write(Matrix<T> matrix, ix row) const {
#pragma unroll
        for (int p = 0; p < COUNT; p++)
            if (matrix.start && column(p) < WIDTH) *matrix.at(row, column(p)) = narrow<T>(parts[p]);
    }

    __device__ Real dot(const Spread& other) const {
        Real sum = 0;
#pragma unroll
        for (int p = 0; p < COUNT; p++) sum = fma(parts[p], other.parts[p], sum);
        return combine<32>(sum, [](Real a, Real b) { return a + b; }, nullptr);
    }

    __device__ void scale(Real factor) {
#pragma unroll
        for (int p = 0; p < COUNT; p++) parts[p] *= factor;
    }

    __device__ void add(Real factor, const Spread& other) {
#pragma unroll
        for (int p = 0; p < COUNT; p++) parts[p] = fma(factor, other.parts[p], parts[p]);
    }
};

// The results for the keys are sums over SUMMED heads in a row, of which there are this many `groups`.
template <class T, int KEY, int VALUE, FlashPass PASS, int SUMMED, class Real, class Find, class IsSeen, class Change,
          class FindKey, class FindValue>
__device__ __forceinline__ void attend_by_rows(ix groups, Lengths lengths, Real scale, Find find, IsSeen is_seen, Change change,
                                               FindKey find_key, FindValue find_value) {
    constexpr bool BY_KEY = PASS == FlashPass::DkDv;
    constexpr int WARPS = THREADS / 32;
    const ix rows = BY_KEY ? lengths.keys : lengths.queries;
    const auto shows = [&](ix head, ix query, ix key) {
        if constexpr (IS_GIVEN<IsSeen>) return is_seen(head, query, key);
        else return true;
    };
    const auto changed = [&](ix head, ix query, ix key, Real dot) {
        if constexpr (IS_GIVEN<Change>) return change(head, query, key, scale * dot);
        else return ChangedScore<Real>{scale * dot, 1};
    };
    await_earlier_kernels();
    for (ix job = (ix)blockIdx.x * WARPS + threadIdx.x / 32; job < groups * rows; job += (ix)gridDim.x * WARPS) {
        auto head = find(job / rows * SUMMED);
        const ix row = job % rows;
        const Span others = lengths.met<BY_KEY>({row, row + 1}, head.first_key);
        Spread<Real, KEY> own_first, other_first, of_first;
        Spread<Real, VALUE> own_second, other_second, of_second;
        own_first.read(BY_KEY ? head.k : head.q, row);
        if constexpr (PASS == FlashPass::Forward) {
            Real top = -3e38f, total = 0;
            for (ix other = others.start; other < others.end; other++) {
                if (!shows(job / rows, row, other)) continue;
                other_first.read(head.k, other, find_key);
                other_second.read(head.v, other, find_value);
                const Real score = changed(job / rows, row, other, own_first.dot(other_first)).score, raised = fmax(top, score);
                const Real fade = exp(top - raised), weight = exp(score - raised);
                of_second.scale(fade);
                of_second.add(weight, other_second);
                total = fma(total, fade, weight);
                top = raised;
            }
            of_second.scale(total == 0 ? 0 : 1 / total);
            of_second.write(head.out, row);
            if (head.second.start && threadIdx.x % 32 == 0) *head.second.at(row) = total == 0 ? UNSEEN : top + log(total);
        } else {
            own_second.read(BY_KEY ? head.v : head.of_out, row);
            for (ix at = 0; at < SUMMED * (others.end - others.start); at++) {
                const ix other = others.start + at / SUMMED, number = job / rows * SUMMED + at % SUMMED;
                const ix query = BY_KEY ? other : row, key = BY_KEY ? row : other;
                if (!shows(number, query, key)) continue;
                if (SUMMED > 1) head = find(number);
                other_first.read(BY_KEY ? head.q : head.k, other);
                other_second.read(BY_KEY ? head.of_out : head.v, other);
                const auto [score, slope] = changed(number, query, key, own_first.dot(other_first));
                const Real weight = exp(score - *head.logsumexps.at(query));
                of_first.add(weight * (own_second.dot(other_second) - *head.dots.at(query)) * scale * slope, other_first);
                if (BY_KEY) of_second.add(weight, other_second);
            }
            of_first.write(head.out, row);
            if (BY_KEY) of_second.write(head.second, row);
        }
    }
}
