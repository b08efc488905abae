typedef unsigned long long Word;

// Entries of HEADER words. One whose source is 0 is followed by its data. A target of 0 ends the tape.
struct Tape {
    Word words[TAPE_WORDS];
};

extern "C" __global__ void __launch_bounds__(THREADS) run(const __grid_constant__ Tape tape) {
    for (unsigned at = 0; at + HEADER <= TAPE_WORDS && tape.words[at];) {
        const Word* entry = tape.words + at;
        char* to = (char*)entry[0];
        const char* from = entry[2] ? (const char*)entry[2] : (const char*)(entry + HEADER);
        const unsigned bytes = entry[4], total = bytes * (unsigned)entry[5];
        for (unsigned i = threadIdx.x; i < total; i += THREADS) {
            const unsigned row = i / bytes, column = i % bytes;
            to[row * entry[1] + column] = from[row * entry[3] + column];
        }
        at += HEADER + (entry[2] ? 0 : (bytes + 7) / 8);
        // A later move may read or replace what this one wrote.
        __syncthreads();
    }
}
