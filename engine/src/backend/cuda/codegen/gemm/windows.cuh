// The TMA's im2col mode, as the loader of a matrix with a line for each window of some images. A line has the CHANNELS of
// each tap, so a panel lies within one tap, and one instruction fetches it for all lines.

template <int WINDOWS_, int TAPS_, int STRIDE, int DILATION, int BEFORE> struct Slide {
    static constexpr int WINDOWS = WINDOWS_, TAPS = TAPS_;
    static __device__ int start(ux window) { return (int)(window % WINDOWS) * STRIDE - BEFORE; }
    static __device__ unsigned short offset(unsigned tap) { return tap % TAPS * DILATION; }
};

template <class Down, class Across, int CHANNELS> struct WindowLoader {
    static constexpr bool COPIES = false;
    const TensorMap& map;

    template <int FETCHERS, int LINES, int WIDTH, class Tile, class T>
    __device__ __forceinline__ void fetch(Tile& tile, int line, int column, Matrix<const T>, Span lines, Span columns,
                                          Barrier& filled) const {
        constexpr int PANELS = (WIDTH + Tile::PANEL - 1) / Tile::PANEL;
        if (fetcher<FETCHERS>() != 0) return;
        const ux row = (ux)lines.start / Across::WINDOWS;
        asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(shared_address(&filled)), "n"(PANELS * LINES * 128) : "memory");
#pragma unroll
        for (int p = 0; p < PANELS; p++) {
            const unsigned at = columns.start + p * Tile::PANEL, tap = at / CHANNELS;
            // Past the last tap, channels that the image lacks give zeros.
            const int channel = tap < Down::TAPS * Across::TAPS ? at % CHANNELS : CHANNELS;
            asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
                         "[%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8};"
                         ::"r"(shared_address(tile.at(line, column + p * Tile::PANEL))), "l"(&map), "r"(channel),
                           "r"(Across::start(lines.start)), "r"(Down::start(row)), "r"((int)(row / Down::WINDOWS)),
                           "r"(shared_address(&filled)), "h"(Across::offset(tap)), "h"(Down::offset(tap / Across::TAPS))
                         : "memory");
        }
    }
};
