// Any collective between ranks that can read each other's GPU memory, as one kernel per rank.
//
// Each ordered pair of ranks has a slot. The sender fills it with the address of its piece; the receiver
// reads the piece from there and empties the slot; the sender ends when it sees that. All slots are thus
// empty between collectives, so a captured kernel replays any number of times, and threads need no staging.
// A process can read only the others' stages. It first copies its pieces to its own, and passes their offsets.
//
// The kernel never triggers dependent launches early: a dependent could take the room that a peer needs.
// The host defines IS_STAGED, MOST_RANKS, THREADS, the causes, the reductions and the element types.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

// Full when neither word is 0 and empty when both are, so the two need not change at once.
struct __align__(16) Slot { u64 address, tag; };

struct Board {
    Slot slots[MOST_RANKS][MOST_RANKS];  // by sender, then receiver
    u32 blocks_staged[MOST_RANKS], blocks_done[MOST_RANKS];
    u32 broken;  // once set, slots may hold stale addresses
};

// This rank's dealings with one member. A tag is a byte count above 16 bits that identify the collective,
// or 0 where nothing goes that way.
struct Link { u64 rank, stage, source, send_tag, target, receive_tag; };

constexpr u64 FULL = 1ull << 63;

__device__ u64 bytes_of(u64 tag) { return tag >> 16; }
__device__ u64 cut_to(u64 tag, u64 bytes) { return bytes < bytes_of(tag) ? bytes << 16 | tag & 0xffff : tag; }

// Processes may be on different GPUs.
__device__ void fence() { IS_STAGED ? __threadfence_system() : __threadfence(); }

// ---- Waiting ----

// In host memory. `cause` is 0, or a cause, this rank and the other one, a byte each. The host keeps the time.
struct Status { u32 cause; u64 nanoseconds; };

struct Waiter {
    volatile Board* board;
    volatile Status* status;
    u64 rank, other, timeout;

    __device__ bool give_up(u32 cause) {
        if (status->cause == 0) status->cause = cause | rank << 8 | other << 16;
        // The host must know the cause before any kernel ends early.
        __threadfence_system();
        board->broken = 1;
        return false;
    }

    // Waits until `slot` is full or empty, and leaves its contents in `seen`. False if the job is over.
    __device__ bool until(bool full, volatile Slot* slot, Slot& seen) {
        u64 start = 0;
        for (u32 spins = 1;; spins++) {
            u32 broken = board->broken;
            seen.address = slot->address;
            // Acquiring also drops what this multiprocessor has cached of the sender's memory.
            if (IS_STAGED) asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(seen.tag) : "l"(&slot->tag) : "memory");
            else asm volatile("ld.acquire.gpu.u64 %0, [%1];" : "=l"(seen.tag) : "l"(&slot->tag) : "memory");
            if (broken) return false;
            if ((seen.address != 0) == full && (seen.tag != 0) == full) return true;
            // Host memory is slow to read, so a short wait never looks at it.
            if (spins % 256 != 0) continue;
            if (status->cause != 0) return give_up(ABORTED);
            u64 now = status->nanoseconds;
            if (start == 0) start = now;
            if (now > start && now - start > timeout) return give_up(TIMED_OUT);
        }
    }
};

// True in the block that gets here last, which then sees what the others wrote. The count wraps to 0.
__device__ bool is_last_block(u32* blocks_done) {
    bool last = false;
    if (threadIdx.x == 0) {
        fence();
        last = atomicInc(blocks_done, gridDim.x - 1) == gridDim.x - 1;
        fence();
    }
    return __syncthreads_or(last);
}

// ---- Moving data ----

template <typename T, int N>
struct __align__(sizeof(T) * N) Pack { T lanes[N]; };

__device__ u64 first_index() { return blockIdx.x * THREADS + threadIdx.x; }
__device__ u64 stride() { return gridDim.x * THREADS; }

template <typename T>
__device__ void copy_as(u64 source, u64 target, u64 bytes) {
    u64 count = bytes / sizeof(T);
    for (u64 i = first_index(); i < count; i += stride()) ((T*)target)[i] = ((const T*)source)[i];
    u64 rest = count * sizeof(T) + first_index();
    if (rest < bytes) ((u8*)target)[rest] = ((const u8*)source)[rest];
}

__device__ void copy(u64 source, u64 target, u64 bytes) {
    if ((source | target) % 16 == 0) copy_as<uint4>(source, target, bytes);
    else if ((source | target) % 4 == 0) copy_as<u32>(source, target, bytes);
    else copy_as<u8>(source, target, bytes);
}

struct Half { u16 bits; };
struct BFloat { u16 bits; };

template <typename T> __device__ T widen(T x) { return x; }
__device__ float widen(BFloat x) { return __uint_as_float((u32)x.bits << 16); }
__device__ float widen(Half x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}

template <typename T> __device__ void narrow(T wide, T& x) { x = wide; }
__device__ void narrow(float wide, Half& x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(x.bits) : "f"(wide)); }
__device__ void narrow(float wide, BFloat& x) {
    u32 bits = __float_as_uint(wide);
    x.bits = wide != wide ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <typename T> __device__ T add(T a, T b) { return a + b; }
__device__ int add(int a, int b) { return (u32)a + (u32)b; }
__device__ long long add(long long a, long long b) { return (u64)a + (u64)b; }

template <typename T>
__device__ T combine(u32 op, T a, T b) {
    if (op == Sum) return add(a, b);
    return (op == Max ? b > a : b < a) || b != b ? b : a;
}

// Combines the packs from `first` up to `last` of all sources, in member order.
template <typename T, int N>
__device__ void reduce_packs(u32 op, const u64* sources, u32 members, u64 target, u64 first, u64 last) {
    for (u64 i = first + first_index(); i < last; i += stride()) {
        decltype(widen(T())) totals[N] = {};
        // Members are read four at a time, so that their loads overlap.
        for (u32 batch = 0; batch < members; batch += 4) {
            Pack<T, N> packs[4];
#pragma unroll
            for (u32 m = 0; m < 4; m++)
                if (batch + m < members) packs[m] = ((const Pack<T, N>*)sources[batch + m])[i];
#pragma unroll
            for (u32 m = 0; m < 4; m++)
                if (batch + m < members)
#pragma unroll
                    for (int lane = 0; lane < N; lane++) {
                        auto value = widen(packs[m].lanes[lane]);
                        totals[lane] = batch + m == 0 ? value : combine(op, totals[lane], value);
                    }
        }
        Pack<T, N> result;
#pragma unroll
        for (int lane = 0; lane < N; lane++) narrow(totals[lane], result.lanes[lane]);
        ((Pack<T, N>*)target)[i] = result;
    }
}

template <typename T>
__device__ void reduce(u32 op, const u64* sources, u32 members, u64 target, u64 bytes) {
    constexpr int N = sizeof(T) == 1 ? 4 : 16 / sizeof(T);
    u64 addresses = target;
    for (u32 m = 0; m < members; m++) addresses |= sources[m];
    u64 packs = addresses % sizeof(Pack<T, N>) == 0 ? bytes / sizeof(Pack<T, N>) : 0;
    reduce_packs<T, N>(op, sources, members, target, 0, packs);
    reduce_packs<T, 1>(op, sources, members, target, packs * N, bytes / sizeof(T));
}

__device__ void receive(u32 op, u32 element, const Link* links, const u64* sources, u32 members) {
    if (op == COPY) {
        for (u32 m = 0; m < members; m++) copy(sources[m], links[m].target, bytes_of(links[m].receive_tag));
        return;
    }
    u64 target = links[0].target, bytes = bytes_of(links[0].receive_tag);
    switch (element) {
        case U8: return reduce<u8>(op, sources, members, target, bytes);
        case I32: return reduce<int>(op, sources, members, target, bytes);
        case I64: return reduce<long long>(op, sources, members, target, bytes);
        case F16: return reduce<Half>(op, sources, members, target, bytes);
        case BF16: return reduce<BFloat>(op, sources, members, target, bytes);
        case F32: return reduce<float>(op, sources, members, target, bytes);
        case F64: return reduce<double>(op, sources, members, target, bytes);
    }
}

// Copies the pieces for others to `stage`, where they lie as in `input`. Members may share a piece.
__device__ void put_on_stage(const Link* links, u32 members, u32 rank, u64 input, u64 stage) {
    u64 source = 0, bytes = 0;
    for (u32 m = 0; m < members; m++) {
        if (links[m].rank == rank || (links[m].source == source && bytes_of(links[m].send_tag) == bytes)) continue;
        source = links[m].source, bytes = bytes_of(links[m].send_tag);
        copy(source, stage + (source - input), bytes);
    }
}

// ---- The kernel ----

// A launch passes only words, so each member's link is six parameters.
#define EACH_MEMBER(X) X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11) X(12) X(13) X(14) X(15)
#define PARAMETERS(m) , u64 a##m, u64 b##m, u64 c##m, u64 d##m, u64 e##m, u64 f##m
#define SELECT(m) if (member == m) link = {a##m, b##m, c##m, d##m, e##m, f##m};
static_assert(MOST_RANKS == 16, "EACH_MEMBER lists them all");

// In each block, thread `m` deals with member `m`. `counts` may hold the elements that really go to each member, and
// then those that come from each.
extern "C" __global__ void __launch_bounds__(THREADS, 2) exchange(
    volatile Board* board, volatile Status* status, u64 timeout, u32 rank, u32 members, u32 op, u32 element,
    const u64* counts, u64 element_bytes, u64 input, u64 stage EACH_MEMBER(PARAMETERS)) {
    __shared__ Link links[MOST_RANKS];
    __shared__ u64 sources[MOST_RANKS];
    u32 member = threadIdx.x;
    Link link = {};
    if (member < members) { EACH_MEMBER(SELECT) }
    if (counts && member < members) {
        link.send_tag = cut_to(link.send_tag, counts[member] * element_bytes);
        link.receive_tag = cut_to(link.receive_tag, counts[members + member] * element_bytes);
    }
    if (member < members) links[member] = link;
    bool offers = blockIdx.x == 0;
    if (IS_STAGED) {
        __syncthreads();
        put_on_stage(links, members, rank, input, stage);
        __syncthreads();
        offers = is_last_block((u32*)&board->blocks_staged[rank]);
    }
    bool sends = link.rank != rank && link.send_tag != 0, receives = link.rank != rank && link.receive_tag != 0;
    volatile Slot *outgoing = &board->slots[rank][link.rank], *incoming = &board->slots[link.rank][rank];
    Waiter waiter = {board, status, rank, link.rank, timeout};

    // Earlier kernels wrote the input, so it is visible to the whole GPU already.
    if (sends && offers) outgoing->address = (IS_STAGED ? link.source - input : link.source) | FULL, outgoing->tag = link.send_tag;
    Slot seen = {link.source, link.receive_tag};
    bool arrived = !receives || waiter.until(true, incoming, seen);
    if (arrived && seen.tag != link.receive_tag) arrived = waiter.give_up(OUT_OF_STEP);
    if (member < members) sources[member] = (receives ? link.stage : 0) + (seen.address & ~FULL);
    if (!__syncthreads_and(arrived)) return;

    receive(op, element, links, sources, members);

    // All that a block read has gone into its stores, so the last block here can let the senders go.
    __syncthreads();
    if (gridDim.x > 1 && !is_last_block((u32*)&board->blocks_done[rank])) return;
    if (receives) incoming->address = 0, incoming->tag = 0;
    if (sends) waiter.until(false, outgoing, seen);
}
