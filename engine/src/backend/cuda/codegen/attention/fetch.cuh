// The warp of flash attention that chooses the tasks and their steps, and fetches their tiles.

// With EARLY, this warp finds its first task and the indices of that before the kernels ahead have ended.
__device__ inline void await_if_early() {
    if constexpr (EARLY) await_earlier_kernels();
}

// The steps of one task: every `splits`th run of OTHERS, for each member. Under a causal mask all tiles meet the first
// keys and the last queries, so they start there, and find in the cache what one of them has fetched.
template <class Flash> struct Steps {
    const Flash& flash;
    Task task;
    Span others;
    ix each;
    // What the mask shows and hides in the 32 steps from `scanned` on.
    ix scanned = -32;
    unsigned shown = 0, hidden = 0;

    // Of the tiles of TOGETHER groups, those that meet the most others start first.
    __device__ Steps(const Flash& flash, ix job) : flash(flash) {
        const ux tiles = flash.tiles(), whole = (ux)job / SPLITS;
        const ux first_group = whole / tiles / TOGETHER * TOGETHER, mates = least(TOGETHER, flash.groups - first_group);
        const ux place = whole - first_group * tiles, tile = BY_KEY ? place / mates : tiles - 1 - place / mates;
        task = {(ix)(first_group + place % mates), (ix)tile * OWN};
        task.first_key = flash.find(task.head(0)).first_key;
        others = flash.met(task, task.first_row, task.first_row + OWN);
        const ix all = pieces(most(others.end - others.start, 0), OTHERS);
        // Merging takes as long as some steps.
        task.split = (ux)job % SPLITS, task.splits = least(most((ix)((ux)all / flash.split_steps()), 1), SPLITS);
        each = pieces(all - task.split, task.splits);
    }

    __device__ ix count() const { return each * LOOPED; }
    __device__ ix member(ix step) const { return (ux)step % LOOPED; }
    __device__ Span span(ix step) const {
        const ix run = (ux)step / LOOPED, first = others.start + (task.split + (BY_KEY ? each - 1 - run : run) * task.splits) * OTHERS;
        return {first, least(first + OTHERS, others.end)};
    }

    // The first step from `step` on that the mask does not hide; past the last if there is none.
    __device__ ix next(ix step) {
        if constexpr (Flash::HAS_MASK)
            for (; step < count(); step = scanned + 32) {
                if (step >= scanned + 32) scan(step);
                if (const unsigned rest = shown >> step - scanned) return step + __ffs(rest) - 1;
            }
        return step;
    }

    __device__ void scan(ix first) {
        const ix step = first + threadIdx.x % 32, last_row = least(task.first_row + OWN, flash.rows()) - 1;
        const Span own = {task.position(task.first_row), task.position(last_row) + 1};
        unsigned cover = 0;
        if (step < count())
            cover = flash.cover(task.head(0, member(step)), BY_KEY ? span(step) : own, BY_KEY ? own : span(step));
        scanned = first, shown = __ballot_sync(~0u, cover & SHOWS_SOME), hidden = __ballot_sync(~0u, cover & HIDES_SOME);
    }
};

// The jobs of one block, each of which is a split of a tile.
//
// With LONG_STEPS, most tiles have only their first split. The others are dealt out to the blocks, which look at 32 at once and
// do those first. Otherwise, and for the first splits, a block claims one job after another.
template <class Flash> struct Jobs {
    const Flash& flash;
    const ix tiles, claimed;
    ix own = -1, dealt, end = 0;
    unsigned found = 0;

    __device__ Jobs(const Flash& flash) : flash(flash), tiles(flash.groups * flash.tiles()), claimed(LONG_STEPS ? tiles : tiles * SPLITS) {
        if (LONG_STEPS) end = tiles * least((ix)((ux)pieces(flash.lengths.keys, OTHERS) / flash.split_steps()), SPLITS);
        // They are counted by split and then by tile, so blocks without a first split get the next ones.
        dealt = (ix)blockIdx.x + pieces(most(tiles - (ix)blockIdx.x, 0), gridDim.x) * (ix)gridDim.x - 32 * (ix)gridDim.x;
    }

    __device__ ix job_of(int lane) const {
        const ux number = dealt + lane * gridDim.x;
        return number % tiles * SPLITS + number / tiles;
    }

    // Past the last, it gives -1.
    __device__ ix next() {
        const int lane = threadIdx.x % 32;
        if constexpr (LONG_STEPS > 0) {
            while (!found && dealt + 32 * (ix)gridDim.x < end) {
                dealt += 32 * (ix)gridDim.x;
                const bool is_dealt = dealt + lane * (ix)gridDim.x < end;
                const Task task = Steps<Flash>(flash, job_of(is_dealt ? lane : 0)).task;
                found = __ballot_sync(~0u, is_dealt && task.split < task.splits);
            }
            if (const int first = __ffs(found)) return found &= found - 1, job_of(first - 1);
        }
        if (own < 0) own = blockIdx.x;
        else if (!flash.next_task) own += gridDim.x;
        else await_if_early(), own = gridDim.x + __shfl_sync(~0u, lane == 0 ? atomicInc(flash.next_task, claimed - 1) : 0, 0);
        return own >= claimed ? -1 : LONG_STEPS ? own * SPLITS : own;
    }
};

// `matrix_of` picks the operand from a head. Packed rows lie in several heads, so each is looked up.
template <int WIDTH, class Flash, class Loader, class Tile, class Pick>
__device__ __forceinline__ void fetch_own(const Flash& flash, const Task& task, const Loader& loader, Tile& tile, Span rows,
                                          Barrier& filled, Pick matrix_of) {
    constexpr int DEPTH = (WIDTH + 15) / 16 * 16;
    const auto first = matrix_of(flash.find(task.head(0)));
    const auto locate = [&](auto, ix row, int) { return matrix_of(flash.find(task.head(row))).at(task.position(row)); };
    if constexpr (PACKED > 1) copy_loader(locate).template fetch<32, OWN_LINES, DEPTH>(tile, 0, 0, first, rows, {0, WIDTH}, filled);
    else loader.template fetch<32, OWN, DEPTH>(tile, 0, 0, first, rows, {0, WIDTH}, filled);
}

template <class T, class Flash> __device__ __forceinline__ void fetch_tasks(const Flash& flash, FlashRoom<T>& room) {
    typename Flash::OwnRing own = {room.own};
    typename Flash::FirstRing firsts = {room.of_firsts};
    typename Flash::SecondRing seconds = {room.of_seconds};
    const int lane = threadIdx.x % 32;
    Jobs<Flash> jobs(flash);
    for (ix job = jobs.next(); job >= 0; job = jobs.next()) {
        Steps<Flash> steps(flash, job);
        const Task& task = steps.task;
        if (task.split >= task.splits) continue;
        const auto head = flash.find(task.head(0));
        const Span rows = {task.first_row, least(task.first_row + OWN, flash.rows())};
        const Span met_by_first = flash.met(task, rows.start, rows.start + 1), met_by_last = flash.met(task, rows.end - 1, rows.end);

        // A task that meets nothing has one step without rows.
        ix step = steps.next(0);
        const auto span = [&] { return step < steps.count() ? steps.span(step) : Span{-OTHERS, -OTHERS}; };
        const auto member = [&] { return step < steps.count() ? steps.member(step) : 0; };
        const auto of_step = [&] { return LOOPED > 1 ? flash.find(task.head(0, member())) : head; };
        const auto first_of = [](const auto& head) { return BY_KEY ? head.q : head.k; };
        const auto second_of = [](const auto& head) { return BY_KEY ? head.of_out : head.v; };
        OthersOfTask<decltype(flash.first), T> first = {flash.first, first_of(head)};
        OthersOfTask<decltype(flash.second), T> second = {flash.second, second_of(head)};
        const auto look_ahead = [&] { first.expect(span()), second.expect(span()); };
        look_ahead();

        await_if_early();
        Barrier& filled = own.await_empty();
        if (lane == 0) room.tasks[own.stage] = task;
        fetch_own<KEY>(flash, task, flash.own_first, room.own_firsts[own.stage], rows, filled,
                       [](const auto& head) { return BY_KEY ? head.k : head.q; });
        if constexpr (HAS_DP)
            fetch_own<VALUE>(flash, task, flash.own_second, room.own_seconds[own.stage], rows, filled,
                             [](const auto& head) { return BY_KEY ? head.v : head.of_out; });
        own.publish();

        do {
            const bool is_real = step < steps.count();
            const unsigned own_member = member();
            const Span others = span();
            const auto other = of_step();
            const bool is_cut = !is_real || others.start < met_by_last.start ||
                                others.start + OTHERS > least(met_by_first.end, met_by_last.end);
            const bool is_masked = Flash::HAS_MASK && is_real && steps.hidden >> step - steps.scanned & 1;
            step = steps.next(step + 1);
            look_ahead();

            Barrier& has_first = firsts.await_empty();
            if (lane == 0) room.steps[firsts.stage] = {others.start, own_member, is_cut, is_masked, step >= steps.count()};
            first.template fetch<KEY>(room.firsts[firsts.stage], first_of(other), others, has_first);
            if constexpr (BY_KEY)
                for (int at = lane; at < OTHERS; at += 32) {
                    const ix query = others.start + at;
                    start_copy<4>(room.statistics[firsts.stage].logsumexps + at, other.logsumexps.at(query), query < others.end ? 4 : 0);
                    start_copy<4>(room.statistics[firsts.stage].dots + at, other.dots.at(query), query < others.end ? 4 : 0);
                }
            if constexpr (BY_KEY) has_first.hold_for_copies();
            firsts.publish();
            Barrier& has_second = seconds.await_empty();
            second.template fetch<VALUE>(room.seconds[seconds.stage], second_of(other), others, has_second);
            seconds.publish();
        } while (step < steps.count());
    }
    own.await_empty();
    if (lane == 0) room.tasks[own.stage].group = -1;
    own.publish();
    await_copies();
}
