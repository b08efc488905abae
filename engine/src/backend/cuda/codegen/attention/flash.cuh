// What the warps of flash attention on the tensor cores share. A block stays for many tasks, each of which is a tile
// of own rows. One warp fetches (`fetch.cuh`), and each of the others multiplies 16 own rows (`multiply.cuh`).
//
// The generator defines these:
//   KEY, VALUE             the widths of a head, which are padded with zeros in shared memory
//   PASS, WANTS_FIRST, WANTS_SECOND   what is computed, and which of its two results
//   WARPS, OTHERS          the warps that multiply, and the other rows in a step
//   OWN_LINES              the most own rows that a tile has. Whatever lies past them stays in its own rows
//   OWN_STAGES, STAGES     the lengths of the rings
//   MEMBERS                the heads in a row that share keys and values, and that one task takes together
//   SPLITS                 the most tasks that share the keys of a tile
//   TOGETHER               the groups of members whose tiles start together, and so find their others in the cache
//   LEAST_SPLIT_STEPS      the steps that are worth a split of their own
//   LONG_STEPS             if not 0, the tiles meet very different numbers of others, and a split should have about so many steps
//   EARLY                  whether the first keys and any indices may be read before the kernels ahead have ended
//   PAGE_LINES             the fewest neighbouring rows of a table that the TMA fetches at once (`paged.cuh`)
//   REGISTERS, FETCH_REGISTERS   if not 0, what a thread has once the fetching warpgroup has given the others its share
//   TAKES_TURNS            whether two warpgroups start their products in turn
//   ALIGNED_RESULTS        whether the results' rows can be stored in packs

constexpr bool BY_KEY = PASS == FlashPass::DkDv, BACKWARD = PASS != FlashPass::Forward;
// dV alone needs no gradient of the weights.
constexpr bool HAS_DP = BACKWARD && WANTS_FIRST;
constexpr int OWN = WARPS * 16, KEY_DEPTH = (KEY + 15) / 16 * 16, VALUE_DEPTH = (VALUE + 15) / 16 * 16;
// The members' queries are own rows side by side, or else others that come in turn.
constexpr int PACKED = BY_KEY ? 1 : MEMBERS, LOOPED = MEMBERS / PACKED;
constexpr float LOG2_E = 1.4426950408889634f;

struct Task {
    // Past the last task, `group` is -1.
    ix group, first_row, first_key;
    int split, splits;

    __device__ ix head(ix row, ix member = 0) const { return group * MEMBERS + (ux)row % PACKED + member; }
    static __device__ ix position(ix row) { return (ux)row / PACKED; }
};

struct Step {
    ix first;
    unsigned member : 29;
    // Whether the range of keys, or the mask, hides some of its scores.
    unsigned is_cut : 1, is_masked : 1, is_last : 1;
};

template <class T> struct FlashRoom {
    Tile<T, OWN, KEY_DEPTH> own_firsts[OWN_STAGES];
    Tile<T, HAS_DP ? OWN : 8, HAS_DP ? VALUE_DEPTH : 16> own_seconds[OWN_STAGES];
    Tile<T, OTHERS, KEY_DEPTH> firsts[STAGES];
    Tile<T, OTHERS, VALUE_DEPTH> seconds[STAGES];
    struct alignas(8) { float logsumexps[BY_KEY ? OTHERS : 1], dots[BY_KEY ? OTHERS : 1]; } statistics[STAGES];
    Task tasks[OWN_STAGES];
    Step steps[STAGES];
    RingBarriers<OWN_STAGES> own;
    RingBarriers<STAGES> of_firsts, of_seconds;
    bool is_last_split;
};

// All that the generator fills in. `find(head)` gives a `Head`, and the next four are loaders.
template <class Find, class OwnFirst, class OwnSecond, class First, class Second, class IsSeen, class Cover, class Change>
struct Flash {
    ix groups;
    Lengths lengths;
    float scale;
    // The first hands out tasks, unless they are all alike. Then there is one for each tile that is split.
    unsigned *next_task, *arrivals;
    float* shares;
    Find find;
    OwnFirst own_first;
    OwnSecond own_second;
    First first;
    Second second;
    IsSeen is_seen;
    Cover cover;
    Change change;

    static constexpr bool HAS_MASK = IS_GIVEN<IsSeen>, HAS_CHANGE = IS_GIVEN<Change>;
    typedef Ring<OWN_STAGES, OwnFirst::COPIES || HAS_DP && OwnSecond::COPIES> OwnRing;
    typedef Ring<STAGES, First::COPIES> FirstRing;
    typedef Ring<STAGES, Second::COPIES> SecondRing;

    __device__ ix rows() const { return BY_KEY ? lengths.keys : lengths.queries * PACKED; }
    __device__ ix tiles() const { return pieces(rows(), OWN); }

    // The steps that are worth a split. With LONG_STEPS, that depends on how many tiles there are to keep the blocks busy.
    __device__ ix split_steps() const {
        if (LONG_STEPS == 0) return LEAST_SPLIT_STEPS;
        const ix for_each_tile = most((ix)(gridDim.x / (ux)most(groups * tiles(), 1)), 1);
        return most(least((ix)(pieces(lengths.keys, OTHERS) / (ux)for_each_tile), LONG_STEPS), LEAST_SPLIT_STEPS);
    }

    // The others that any of the own rows from `start` to below `end` meets.
    __device__ Span met(const Task& task, ix start, ix end) const {
        return lengths.met<BY_KEY>({task.position(start), task.position(end - 1) + 1}, task.first_key);
    }
};
template <class... Slots> Flash(ix, Lengths, float, unsigned*, unsigned*, float*, Slots...) -> Flash<Slots...>;
