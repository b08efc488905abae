// Quantised weights in a load slot: 16 bytes of words, with their zero and their scale. They stay so until they are used, and
// are then widened two at a time. This needs compute capability 8.0.

template <class T> __device__ __forceinline__ unsigned multiply_add_pairs(unsigned a, unsigned b, unsigned c) {
    if constexpr (IS_F16<T>) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    else asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

// `a & mask | b`, in one instruction.
__device__ __forceinline__ unsigned masked_or(unsigned a, unsigned mask, unsigned b) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(a) : "r"(mask), "r"(b));
    return a;
}

// If FOURS_SHARE, four neighbouring loads have the same scale.
template <class T, Code CODE, bool FOURS_SHARE> struct Packed {
    static constexpr int PAIRS = CODE == Code::E4M3 ? 2 : 4, LEN = 8 * PAIRS, PACKS = LEN / 8;
    Vectorised<int, 4> words;
    // Their bits. Any arithmetic on them would have to wait for their loads.
    unsigned zero, scale;

    // Elements `2 * at` and the next of a word, as half floats that lack a factor or have a large number added.
    static __device__ __forceinline__ unsigned raw(unsigned word, int at) {
        constexpr unsigned SIGNS = 0x80008000;
        if constexpr (CODE == Code::U4) {
            return masked_or(word >> 4 * at, 0x000f000f, IS_F16<T> ? 0x64006400 : 0x43004300);
        } else if constexpr (CODE == Code::E2M1) {
            constexpr int LOW = IS_F16<T> ? 9 : 6;
            const unsigned moved = 4 * at < LOW ? word << (LOW - 4 * at) : word >> (4 * at - LOW);
            return masked_or(word << (12 - 4 * at), SIGNS, moved & 0x00070007 << LOW);
        } else {
            constexpr int DOWN = IS_F16<T> ? 1 : 4;
            const unsigned bytes = __byte_perm(word, 0, at ? 0x3424 : 0x1404);
            return masked_or(bytes, SIGNS, bytes >> DOWN & 0x7f007f00 >> DOWN);
        }
    }

    // Calls `take(p, pack)` for each pack of 8 elements, in the order of `p ^ turn`.
    template <bool IS_SCALED = true, class Take> __device__ __forceinline__ void widen(int turn, Take take) const {
        constexpr float FACTOR = CODE == Code::U4 ? 1 : CODE == Code::E2M1 ? (IS_F16<T> ? 0x1p14f : 0x1p126f) : IS_F16<T> ? 0x1p8f : 0x1p120f;
        const float offset = -::widen(T{(unsigned short)zero}) - (CODE != Code::U4 ? 0 : IS_F16<T> ? 1024 : 128);
        const unsigned factors = pair_of<T>(FACTOR, FACTOR), offsets = pair_of<T>(offset, offset), scales = scale * 0x10001;
        int turned[4], half[4];
        const int flips = turn * (4 / PACKS);
#pragma unroll
        for (int w = 0; w < 4; w++) half[w] = flips & 2 ? words[w ^ 2] : words[w];
#pragma unroll
        for (int w = 0; w < 4; w++) turned[w] = flips & 1 ? half[w ^ 1] : half[w];
#pragma unroll
        for (int p = 0; p < PACKS; p++) {
            Vectorised<T, 8> pack;
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const unsigned centred = multiply_add_pairs<T>(raw(turned[(4 * p + i) / PAIRS], i % PAIRS), factors, offsets);
                pack.pairs[i] = IS_SCALED ? multiply_add_pairs<T>(centred, scales, 0x80008000) : centred;
            }
            take(p ^ turn, pack);
        }
    }

    // With this turn, 8 neighbouring lanes that hold neighbouring loads meet all banks of shared memory.
    static __device__ int own_turn() { return threadIdx.x / (8 / PACKS) % PACKS; }

    // The product with the elements that `vector(p)` gives for each pack. The whole warp calls this, and four neighbouring lanes
    // have one row. The tensor cores multiply each four's weights by each four's vector, and the diagonal of that is kept.
    template <class Vector> __device__ __forceinline__ float times(Vector vector) const {
        // The first half of each pack is in the upper rows, and the second in the lower ones.
        float sums[2][4] = {};
        widen<!FOURS_SHARE>(own_turn(), [&](int p, const Vectorised<T, 8>& own) {
            const Vectorised<T, 8> other = vector(p);
#define MULTIPLY_OWN(TYPE)                                                                                           \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "                                               \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                            \
        : "+f"(sums[h][0]), "+f"(sums[h][1]), "+f"(sums[h][2]), "+f"(sums[h][3])                                     \
        : "r"(own.pairs[0]), "r"(own.pairs[2]), "r"(own.pairs[1]), "r"(own.pairs[3]), "r"(other.pairs[2 * h]),       \
          "r"(other.pairs[2 * h + 1]))
#pragma unroll
            for (int h = 0; h < 2; h++) {
                if constexpr (IS_F16<T>) MULTIPLY_OWN("f16");
                else MULTIPLY_OWN("bf16");
            }
        });
        const int four = threadIdx.x % 32 / 4;
        const float sum = threadIdx.x % 4 != four / 2 ? 0 : four % 2 ? sums[0][1] + sums[1][3] : sums[0][0] + sums[1][2];
        return FOURS_SHARE ? sum * ::widen(T{(unsigned short)scale}) : sum;
    }
};

template <class T, Code CODE, bool FOURS_SHARE> constexpr bool IS_PACKED<Packed<T, CODE, FOURS_SHARE>> = true;
