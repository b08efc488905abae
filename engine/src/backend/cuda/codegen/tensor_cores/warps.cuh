// Products on the tensor cores by each warp alone. They have ended when their functions return.
//
// An `f32` is split into two TF32 numbers, whose three largest products are together good to about 2^-21.

// The rows of the threads that multiply together.
constexpr int MMA_ROWS = 16;

// Loads four matrices of 8 lines of 16 bytes, or their transposes. Lane `l` points to line `l % 8` of matrix `l / 8`.
template <bool TRANSPOSED> __device__ __forceinline__ void load_four(unsigned (&four)[4], const void* line) {
#define LOAD_FOUR(HOW)                                                                                               \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" HOW ".shared.b16 {%0, %1, %2, %3}, [%4];"                           \
                 : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3]) : "r"(shared_address(line)) : "memory")
    if constexpr (TRANSPOSED) LOAD_FOUR(".trans");
    else LOAD_FOUR("");
}

// Reads 16 rows by 32 bytes of the depth, first down and then across. With IN_PAIRS, a lane's `f32`s are neighbours in
// the depth, as they are in `Weights`. Both operands must agree in that.
template <bool IN_PAIRS, class Tile, bool K_MAJOR>
__device__ __forceinline__ void read_block(unsigned (&block)[4], Operand<Tile, K_MAJOR> of, int row, int number) {
    const int lane = threadIdx.x % 32, first = of.first + row, depth = number * 2 * Tile::PACK;
    if constexpr (K_MAJOR) {
        load_four<false>(block, of.tile.at(first + lane % 16, depth + lane / 16 * Tile::PACK));
    } else if constexpr (Tile::PACK == 8) {
        load_four<true>(block, of.tile.at(depth + lane / 16 * 8 + lane % 8, first + lane / 8 % 2 * 8));
    } else {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int line = depth + (IN_PAIRS ? lane % 4 * 2 + i / 2 : lane % 4 + i / 2 * 4);
            block[i] = __float_as_uint(*of.tile.at(line, first + lane / 4 + i % 2 * 8));
        }
    }
}

template <bool IN_PAIRS, class T, int DEPTH>
__device__ __forceinline__ void read_block(unsigned (&block)[4], const Weights<T, DEPTH>& weights, int, int number) {
#pragma unroll
    for (int i = 0; i < 4; i++) block[i] = weights.blocks[number][i];
}

// Adds the products of the rows of two blocks to 16 x 16 sums.
template <class T> __device__ __forceinline__ void multiply(float* sums, const unsigned (&left)[4], const unsigned (&right)[4]) {
#define MULTIPLY(DEPTH, TYPE)                                                                                        \
    asm volatile("mma.sync.aligned.m16n8k" DEPTH ".row.col.f32." TYPE "." TYPE ".f32 "                               \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                   \
                 : "+f"(sums[4 * n]), "+f"(sums[4 * n + 1]), "+f"(sums[4 * n + 2]), "+f"(sums[4 * n + 3])            \
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[n]), "r"(right[n + 2]))
#pragma unroll
    for (int n = 0; n < 2; n++) {
        if constexpr (sizeof(T) == 4) MULTIPLY("8", "tf32");
        else if constexpr (IS_F16<T>) MULTIPLY("16", "f16");
        else MULTIPLY("16", "bf16");
    }
}

// Rounds `high` to TF32, and gives the rest to `low`.
__device__ __forceinline__ void split(unsigned (&high)[4], unsigned (&low)[4]) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const float whole = __uint_as_float(high[i]);
        asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(high[i]) : "f"(whole));
        low[i] = __float_as_uint(whole - __uint_as_float(high[i]));
    }
}

template <int DEPTH, bool IN_PAIRS, int WIDTH, class Left, class Right, bool K_MAJOR>
__device__ __forceinline__ void add_products(Sums<WIDTH>& sums, const Left& left, Operand<Right, K_MAJOR> right) {
    typedef typename Right::Element T;
    constexpr int BLOCKS = sizeof(T) / 2;
#pragma unroll
    for (int d = 0; d < DEPTH / 16; d++) {
        unsigned own[BLOCKS][4], own_low[BLOCKS][4], other[4], other_low[4];
#pragma unroll
        for (int b = 0; b < BLOCKS; b++) {
            read_block<IN_PAIRS>(own[b], left, 0, d * BLOCKS + b);
            if constexpr (sizeof(T) == 4) split(own[b], own_low[b]);
        }
#pragma unroll
        for (int n = 0; n < WIDTH; n += 16) {
            if constexpr (sizeof(T) == 2) {
                read_block<IN_PAIRS>(other, right, n, d);
                multiply<T>(&sums[n / 2], own[0], other);
            } else {
                // The tensor cores round their sums towards zero, so those are kept short.
                float large[8] = {}, small[8] = {};
#pragma unroll
                for (int b = 0; b < BLOCKS; b++) {
                    read_block<IN_PAIRS>(other, right, n, d * BLOCKS + b);
                    split(other, other_low);
                    multiply<T>(small, own_low[b], other);
                    multiply<T>(large, own[b], other);
                    multiply<T>(small, own[b], other_low);
                }
                // The rest of an infinity is NaN.
#pragma unroll
                for (int i = 0; i < 8; i++) sums[n / 2 + i] += fabsf(small[i]) < 3e38f ? large[i] + small[i] : large[i];
            }
        }
    }
}

// The product of each of the warp's rows of `left` with each row of `right`. With ADDS, it is added to `sums`.
template <int DEPTH, bool ADDS, int WIDTH, class Left, bool LEFT_K_MAJOR, class Right, bool RIGHT_K_MAJOR>
__device__ __forceinline__ void start_mma(Sums<WIDTH>& sums, Operand<Left, LEFT_K_MAJOR> left, Operand<Right, RIGHT_K_MAJOR> right) {
    if constexpr (!ADDS) sums = {};
    add_products<DEPTH, !LEFT_K_MAJOR && !RIGHT_K_MAJOR>(sums, left, right);
}

// Adds the `lines` of a tile, each times its weight.
template <class T, int DEPTH, int WIDTH, class Right>
__device__ __forceinline__ void start_mix(Sums<WIDTH>& sums, Weights<T, DEPTH>& weights, Right& lines) {
    add_products<DEPTH, true>(sums, weights, operand<false>(lines));
}

template <int PENDING, class... All> __device__ void await_mma(All&...) {}
