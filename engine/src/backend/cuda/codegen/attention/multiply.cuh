// The warps of flash attention that multiply, and the whole kernel. Scores exist only in registers.

// The softmax so far of a lane's two rows, in powers of two. Each of a row's four lanes has a part of its total.
struct RunningSoftmax {
    float tops[2] = {-3e38f, -3e38f}, totals[2] = {}, fades[2];

    // Turns more scores, times a positive `factor`, into weights. Earlier weights match them once they have faded.
    __device__ __forceinline__ void advance(Sums<OTHERS>& scores, float factor) {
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
};

template <class T, class Flash> struct Multiplier {
    const Flash& flash;
    FlashRoom<T>& room;
    int warp;
    typename Flash::OwnRing own = {room.own};
    typename Flash::FirstRing firsts = {room.of_firsts};
    typename Flash::SecondRing seconds = {room.of_seconds};
    unsigned own_stage;

    // It stays in shared memory until its stage is released, and so takes no registers meanwhile.
    __device__ const Task& task() const { return room.tasks[own_stage]; }
    __device__ ix row(const Task& task, int h) const { return task.first_row + warp * 16 + Sums<16>::row(2 * h); }
    __device__ int mma_row() const { return warp * 16 / MMA_ROWS * MMA_ROWS; }
    // What scores are still to be multiplied by once they are adjusted, to be powers of two.
    __device__ float factor() const { return Flash::HAS_CHANGE || flash.scale <= 0 ? LOG2_E : flash.scale * LOG2_E; }

    // Warpgroups start their products in turn, so that one's softmax runs beside another's products.
    __device__ void await_turn() const {
        if constexpr (TAKES_TURNS) asm volatile("bar.sync %0, 256;" ::"r"(2 + warp / 4) : "memory");
    }
    __device__ void pass_turn() const {
        if constexpr (TAKES_TURNS) asm volatile("bar.arrive %0, 256;" ::"r"(2 + (warp / 4 + 1) % (WARPS / 4)) : "memory");
    }

    __device__ __forceinline__ void start_scores(Sums<OTHERS>& scores, unsigned stage) {
        start_mma<KEY_DEPTH, false>(scores, operand<true>(room.own_firsts[own_stage], mma_row()), operand<true>(room.firsts[stage]));
    }

    // Calls `work(i, head, query, key)` for each of a lane's scores. Rows that do not exist repeat one that does.
    template <class Work> __device__ __forceinline__ void for_scores(const Step& step, Work work) const {
        const ix last_row = flash.rows() - 1, last_other = (BY_KEY ? flash.lengths.queries : flash.lengths.keys) - 1;
        const Task own_task = task();
        if (step.first < 0) return;
#pragma unroll
        for (int i = 0; i < OTHERS / 2; i++) {
            const ix own_row = least(row(own_task, Sums<OTHERS>::half(i)), last_row);
            const ix own = own_task.position(own_row), other = least(step.first + Sums<OTHERS>::column(i), last_other);
            work(i, own_task.head(own_row, step.member), BY_KEY ? other : own, BY_KEY ? own : other);
        }
    }

    // Applies the score function, and makes the hidden scores minus infinity.
    __device__ __forceinline__ void adjust(Sums<OTHERS>& scores, Sums<OTHERS>& slopes, const Step& step) const {
        const float hidden = __uint_as_float(0xff800000);
#pragma unroll
        for (int i = 0; i < scores.COUNT; i++) {
            if (Flash::HAS_CHANGE || flash.scale <= 0) scores[i] *= flash.scale;
            slopes[i] = 1;
        }
        if constexpr (Flash::HAS_CHANGE)
            for_scores(step, [&](int i, ix head, ix query, ix key) {
                const auto changed = flash.change(head, query, key, scores[i]);
                scores[i] = changed.score, slopes[i] = changed.slope;
            });
        if constexpr (Flash::HAS_MASK)
            if (step.is_masked)
                for_scores(step, [&](int i, ix head, ix query, ix key) { scores[i] = flash.is_seen(head, query, key) ? scores[i] : hidden; });
        if (!step.is_cut) return;
        const ix first = step.first + scores.column(0), rows[2] = {row(task(), 0), row(task(), 1)};
        const Span spans[2] = {flash.met(task(), rows[0], rows[0] + 1), flash.met(task(), rows[1], rows[1] + 1)};
#pragma unroll
        for (int i = 0; i < scores.COUNT; i++) {
            const ix column = i / 4 * 8 + i % 2;
            const Span span = spans[scores.half(i)];
            if (column < span.start - first || column >= span.end - first) scores[i] = hidden;
        }
    }

    // The products of one step's scores and of the last step's weights run beside the softmax.
    __device__ __forceinline__ void forward() {
        Sums<VALUE_DEPTH> out = {};
        Sums<OTHERS> scores, slopes;
        Weights<T, OTHERS> weights;
        RunningSoftmax softmax;
        unsigned stage = firsts.take();
        Step step = room.steps[stage];
        start_scores(scores, stage);
        await_mma<0>(scores);
        firsts.release(stage);
        adjust(scores, slopes, step);
        softmax.advance(scores, factor());
        weights.round(scores);
        while (!step.is_last) {
            stage = firsts.take();
            step = room.steps[stage];
            await_turn();
            start_scores(scores, stage);
            const unsigned values = seconds.take();
            start_mix(out, weights, room.seconds[values]);
            pass_turn();
            await_mma<1>(scores);
            firsts.release(stage);
            adjust(scores, slopes, step);
            softmax.advance(scores, factor());
            await_mma<0>(out, weights, scores);
            seconds.release(values);
#pragma unroll
            for (int i = 0; i < out.COUNT; i++) out[i] *= softmax.fades[out.half(i)];
            weights.round(scores);
        }
        const Task ended = task();
        own.release(own_stage);
        const unsigned values = seconds.take();
        start_mix(out, weights, room.seconds[values]);
        await_mma<0>(out);
        seconds.release(values);
        write_output(ended, out, softmax);
    }

    __device__ __forceinline__ void write_output(const Task& task, Sums<VALUE_DEPTH>& out, const RunningSoftmax& softmax) {
        const bool is_split = SPLITS > 1 && task.splits > 1;
#pragma unroll
        for (int h = 0; h < 2; h++) {
            const float total = combine<4>(softmax.totals[h], [](float a, float b) { return a + b; }, nullptr);
            const float share = total == 0 ? 0 : 1 / total;
            const float logsumexp = total == 0 ? UNSEEN : (softmax.tops[h] + log2f(total)) / LOG2_E;
            const ix own_row = row(task, h);
            const bool is_live = own_row < flash.rows(), writes_statistic = is_live && threadIdx.x % 4 == 0;
            if (!__any_sync(~0u, is_live)) break;
            if (is_split) {
                float* const part = share_of(task, own_row, task.split);
                out.template write<VALUE_DEPTH, true>(h, is_live ? part : nullptr, share);
                if (writes_statistic) part[VALUE_DEPTH] = logsumexp;
            } else {
                const auto head = flash.find(task.head(own_row));
                const ix query = task.position(own_row);
                if constexpr (WANTS_FIRST) out.template write<VALUE, ALIGNED_RESULTS>(h, is_live ? head.out.at(query) : nullptr, share);
                if (WANTS_SECOND && writes_statistic) *head.second.at(query) = logsumexp;
            }
        }
        if constexpr (SPLITS > 1)
            if (is_split) merge(task);
    }

    // Each split leaves its output for a row, and then its logsumexp.
    __device__ float* share_of(const Task& task, ix row, int split) const {
        return flash.shares + ((task.group * flash.rows() + row) * SPLITS + split) * (VALUE_DEPTH + 4);
    }

    // The last split to end merges them all, in a fixed order.
    __device__ __forceinline__ void merge(const Task& task) {
        const auto meet = [] { asm volatile("bar.sync 1, %0;" ::"n"(WARPS * 32) : "memory"); };
        meet();
        if (threadIdx.x == 0)
            room.is_last_split = count_arrival(flash.arrivals + task.group * flash.tiles() + task.first_row / OWN, task.splits);
        meet();
        if (!room.is_last_split) return;
        constexpr int PACKS = VALUE_DEPTH / 4, TOGETHER = SPLITS < 16 ? SPLITS : 16;
        for (int at = threadIdx.x; at < least(OWN, flash.rows() - task.first_row) * PACKS; at += WARPS * 32) {
            const ix own_row = task.first_row + at / PACKS, column = at % PACKS * 4;
            float top = UNSEEN, total = 0, sums[4] = {};
            for (int first = 0; first < task.splits; first += TOGETHER) {
                float4 parts[TOGETHER];
                float logsumexps[TOGETHER], raised = top;
#pragma unroll
                for (int s = 0; s < TOGETHER; s++) {
                    const float* const part = share_of(task, own_row, least(first + s, task.splits - 1));
                    parts[s] = __ldcg((const float4*)(part + column)), logsumexps[s] = __ldcg(part + VALUE_DEPTH);
                }
#pragma unroll
                for (int s = 0; s < TOGETHER; s++) raised = fmaxf(raised, logsumexps[s]);
                const float fade = quick_exp(top - raised);
                top = raised, total *= fade;
#pragma unroll
                for (int e = 0; e < 4; e++) sums[e] *= fade;
#pragma unroll
                for (int s = 0; s < TOGETHER; s++) {
                    const float weight = first + s < task.splits ? quick_exp(logsumexps[s] - top) : 0;
                    const float part[4] = {parts[s].x, parts[s].y, parts[s].z, parts[s].w};
                    total += weight;
#pragma unroll
                    for (int e = 0; e < 4; e++) sums[e] = fmaf(weight, part[e], sums[e]);
                }
            }
            const auto head = flash.find(task.head(own_row));
#pragma unroll
            for (int e = 0; e < 4; e++)
                if (WANTS_FIRST && column + e < VALUE) head.out.at(task.position(own_row))[column + e] = narrow<T>(sums[e] / total);
            if (WANTS_SECOND && column == 0) *head.second.at(task.position(own_row)) = top + logf(total);
        }
    }

    // The gradients of the own rows.
    __device__ __forceinline__ void backward() {
        constexpr bool HAS_DV = BY_KEY && WANTS_SECOND;
        Sums<HAS_DP ? KEY_DEPTH : 16> of_first = {};
        Sums<HAS_DV ? VALUE_DEPTH : 16> of_second = {};
        float logsumexps[2], dots[2];
        if constexpr (!BY_KEY)
#pragma unroll
            for (int h = 0; h < 2; h++) {
                const ix own_row = least(row(task(), h), flash.rows() - 1);
                const auto head = flash.find(task().head(own_row));
                logsumexps[h] = *head.logsumexps.at(Task::position(own_row)), dots[h] = *head.dots.at(Task::position(own_row));
            }
        Step step;
        do {
            Sums<OTHERS> scores, dp, slopes;
            Weights<T, OTHERS> weights, of_scores;
            const unsigned stage = firsts.take();
            const auto& statistics = room.statistics[stage];
            step = room.steps[stage];
            await_turn();
            start_scores(scores, stage);
            seconds.take();
            if constexpr (HAS_DP)
                start_mma<VALUE_DEPTH, false>(dp, operand<true>(room.own_seconds[own_stage], mma_row()), operand<true>(room.seconds[stage]));
            pass_turn();
            await_mma<HAS_DP>(scores);
            adjust(scores, slopes, step);
#pragma unroll
            for (int i = 0; i < scores.COUNT; i++) {
                const float logsumexp = BY_KEY ? statistics.logsumexps[scores.column(i)] : logsumexps[scores.half(i)];
                scores[i] = power_of_two(fmaf(scores[i], factor(), -LOG2_E * logsumexp));
            }
            if constexpr (HAS_DV) weights.round(scores), start_mix(of_second, weights, room.seconds[stage]);
            if constexpr (HAS_DP) {
                await_mma<HAS_DV>(dp);
                if constexpr (!HAS_DV) seconds.release(stage);
#pragma unroll
                for (int i = 0; i < scores.COUNT; i++)
                    dp[i] = scores[i] * slopes[i] * (dp[i] - (BY_KEY ? statistics.dots[scores.column(i)] : dots[scores.half(i)]));
                // What is hidden may hold anything.
                if (BY_KEY && step.is_cut || Flash::HAS_CHANGE && (step.is_cut || step.is_masked))
#pragma unroll
                    for (int i = 0; i < scores.COUNT; i++) dp[i] = scores[i] == 0 ? 0 : dp[i];
                of_scores.round(dp);
                start_mix(of_first, of_scores, room.firsts[stage]);
            }
            await_mma<0>(of_first, of_second);
            firsts.release(stage);
            if constexpr (HAS_DV) seconds.release(stage);
        } while (!step.is_last);
        const Task ended = task();
        own.release(own_stage);
#pragma unroll
        for (int h = 0; h < 2; h++) {
            const ix own_row = row(ended, h), at = ended.position(own_row);
            const auto head = flash.find(ended.head(own_row));
            const bool is_live = own_row < flash.rows();
            if constexpr (HAS_DP) of_first.template write<KEY, ALIGNED_RESULTS>(h, is_live ? head.out.at(at) : nullptr, flash.scale);
            if constexpr (HAS_DV) of_second.template write<VALUE, ALIGNED_RESULTS>(h, is_live ? head.second.at(at) : nullptr, 1);
        }
    }

    __device__ __forceinline__ void run() {
        if (warp / 4 == WARPS / 4 - 1) pass_turn();
        while (own_stage = own.take(), task().group >= 0) {
            if constexpr (BACKWARD) backward();
            else forward();
        }
    }
};

template <class T, class Flash> __device__ __forceinline__ void flash_attention(const Flash& flash, char* shared) {
    FlashRoom<T>& room = *(FlashRoom<T>*)shared;
    static_assert(sizeof room <= STAGE_BYTES);
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    room.own.start(1, WARPS), room.of_firsts.start(1, WARPS), room.of_seconds.start(1, WARPS);
    show_writes();
    __syncthreads();
    if (!EARLY || warp < WARPS) await_earlier_kernels(), trigger_dependent_launch();
    if (warp < WARPS) {
        if constexpr (REGISTERS > 0) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
        Multiplier<T, Flash>{flash, room, warp}.run();
    } else {
        if constexpr (REGISTERS > 0) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(FETCH_REGISTERS));
        if (warp == THREADS / 32 - 1) fetch_tasks(flash, room);
    }
}
