// What the kernels for every pass of flash attention share.
//
// A kernel makes the rows of the result for its *own* queries or keys, from the *others* that those meet. Each side has
// two matrices: the queries and the gradient of the output, or the keys and the values. The product of the first two
// gives the scores, and that of the second two the gradients of the weights.

enum class FlashPass { Forward, Dq, DkDv };

// The logsumexp of a query that sees no key, as `Attention::UNSEEN` is on the host.
constexpr float UNSEEN = -1e30f;

// The operands at one position of the leading dimensions. Only the gradients have the second three.
template <class T, class Real, class Second> struct Head {
    Matrix<const T> q, k, v, of_out;
    Matrix<const Real> logsumexps, dots;
    // Either may be null. The second has the output's logsumexps, or dV.
    Matrix<T> out;
    Matrix<Second> second;
    ix first_key;
};

struct Lengths {
    // Query `i` sees no key after `i + reach`.
    ix queries, keys, reach;

    // The others that any of `own` meets.
    template <bool BY_KEY> __device__ Span met(Span own, ix first_key) const {
        if (!BY_KEY) return {first_key, own.start < queries ? least(keys, least(own.end, queries) + reach) : 0};
        const ix first = most(own.start, first_key);
        return {most(first - reach, 0), first < least(own.end, keys) ? queries : 0};
    }
};

// The slots for the user's functions, each of which may be absent:
//   is_seen(head, query, key)        is the mask
//   cover(head, queries, keys)       says what the mask shows of those spans
//   change(head, query, key, score)  is the score function
struct Absent {};
template <class Slot> constexpr bool IS_GIVEN = true;
template <> constexpr bool IS_GIVEN<Absent> = false;

// With its derivative by the score.
template <class Real> struct ChangedScore { Real score, slope; };

// The bits of a cover, as in `ir/graph/score.rs`.
constexpr unsigned SHOWS_SOME = 1, HIDES_SOME = 2;

template <int TILE, class OfTile> struct Cover {
    OfTile of_tile;

    __device__ unsigned operator()(ix head, Span queries, Span keys) const {
        unsigned bits = 0;
#pragma unroll 1
        for (ix down = queries.start / TILE; down * TILE < queries.end; down++)
#pragma unroll 1
            for (ix across = keys.start / TILE; across * TILE < keys.end; across++) bits |= of_tile(head, down, across);
        return bits;
    }
};
