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
