// Adds slice `j` of each line to that line's element `target(j)`, in the order of `j`. A warp takes 32 lines, and the
// targets that are equal modulo CLASSES.
template <int CLASSES, class Target, class From, class To>
__device__ void scatter(ix lines, ix slices, Target target, From from, To to) {
    constexpr int WARPS = THREADS / 32, AHEAD = 8;
    const int lane = threadIdx.x % 32;
    const ix bands = pieces(lines, 32);
    for (ix job = blockIdx.x * WARPS + threadIdx.x / 32; job < bands * CLASSES; job += gridDim.x * WARPS) {
        const ix line = job % bands * 32 + lane, own_class = job / bands;
        for (ix first = 0; first < slices; first += AHEAD * 32) {
            ix targets[AHEAD];
#pragma unroll
            for (int a = 0; a < AHEAD; a++) targets[a] = target(least(first + a * 32 + lane, slices - 1));
#pragma unroll
            for (int a = 0; a < AHEAD; a++) {
                const bool is_own = first + a * 32 + lane < slices && targets[a] >= 0 && targets[a] % CLASSES == own_class;
                for (unsigned left = __ballot_sync(~0u, is_own); left; left &= left - 1) {
                    const int next = __ffs(left) - 1;
                    const ix k = __shfl_sync(~0u, targets[a], next);
                    if (line < lines) *to(line, k) = add(*to(line, k), *from(line, first + a * 32 + next));
                }
            }
        }
    }
}
