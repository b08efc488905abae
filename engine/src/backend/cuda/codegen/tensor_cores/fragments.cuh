// Matrices as the tensor cores hold them in a warp's registers, from compute capability 8.0.
//
// In a matrix of 8 x 8, lane `l` holds the two elements of row `l / 4` from column `l % 4 * 2`. A left operand of
// 16 x 16 is four of those, first down and then across. A sum of 16 x 8 is two, one below the other.

// Among each four neighbouring lanes, word `i` of lane `j` changes places with word `j` of lane `i`.
__device__ __forceinline__ void transpose_in_quads(unsigned (&words)[4]) {
#pragma unroll
    for (int gap = 1; gap < 4; gap *= 2)
#pragma unroll
        for (int low = 0; low < 4; low++) {
            if (low & gap) continue;
            const bool is_upper = threadIdx.x & gap;
            const unsigned got = __shfl_xor_sync(~0u, is_upper ? words[low] : words[low + gap], gap);
            words[low] = is_upper ? got : words[low];
            words[low + gap] = is_upper ? words[low + gap] : got;
        }
}

// A warp's 16 rows of sums. A lane has those for which `row(i)` and `column(i)` hold.
template <int WIDTH> struct Sums {
    static constexpr int COUNT = WIDTH / 2;
    float all[COUNT];

    __device__ float& operator[](int i) { return all[i]; }
    // Which of a lane's two rows.
    static __device__ int half(int i) { return i / 2 % 2; }
    static __device__ int row(int i) { return threadIdx.x % 32 / 4 + half(i) * 8; }
    static __device__ int column(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

    // Of the 32 columns from the constant `first` in a lane's row `h`, the 8 from `first + lane % 4 * 8`.
    template <class T> __device__ __forceinline__ Vectorised<T, 8> pack(int first, int h, float factor = 1) {
        const auto at = [&](int block, int e) {
            const int i = first / 2 + block * 4 + h * 2 + e;
            return i < COUNT ? all[i] * factor : 0;
        };
        Vectorised<T, 8> pack;
        if constexpr (sizeof(T) == 2) {
#pragma unroll
            for (int block = 0; block < 4; block++) pack.pairs[block] = pair_of<T>(at(block, 0), at(block, 1));
            transpose_in_quads(pack.pairs);
        } else {
#pragma unroll
            for (int e = 0; e < 2; e++) {
                unsigned words[4];
#pragma unroll
                for (int block = 0; block < 4; block++) words[block] = __float_as_uint(at(block, e));
                transpose_in_quads(words);
#pragma unroll
                for (int pair = 0; pair < 4; pair++) pack.set(2 * pair + e, __uint_as_float(words[pair]));
            }
        }
        return pack;
    }

    // Writes COLUMNS of a lane's row `h`, times `factor`, unless `row` is null. The whole warp calls this.
    template <int COLUMNS, bool IS_ALIGNED, class T> __device__ __forceinline__ void write(int h, T* row, float factor) {
#pragma unroll
        for (int first = 0; first < COLUMNS; first += 32) {
            const auto values = pack<T>(first, h, factor);
            const int column = first + threadIdx.x % 4 * 8;
            if constexpr (IS_ALIGNED) {
                if (row && column < COLUMNS) store(row + column, values);
            } else {
#pragma unroll
                for (int e = 0; e < 8; e++)
                    if (row && column + e < COLUMNS) row[column + e] = values[e];
            }
        }
    }
};

// A warp's 16 rows of a left operand, which it has computed. Each block is the 32 bytes of a row that one product takes.
template <class T, int DEPTH> struct Weights {
    unsigned blocks[DEPTH * sizeof(T) / 32][4];

    __device__ __forceinline__ void round(Sums<DEPTH>& sums) {
#pragma unroll
        for (int i = 0; i < sums.COUNT; i++) {
            if constexpr (sizeof(T) == 4) blocks[i / 4][i % 2 * 2 + i / 2 % 2] = __float_as_uint(sums[i]);
            else if (i % 2) blocks[i / 8][i / 2 % 4] = pair_of<T>(sums[i - 1], sums[i]);
        }
    }
};
