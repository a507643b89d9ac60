// Histograms on an NVIDIA GPU. cuda.py defines the names in capitals, and `Term`.
//
// A block of threads sums one tile: some rows, features, groups and planes. It adds in shared
// memory, whose atomic additions are many times as fast as the device's, and hands on only its sums.

template <typename Value>
struct alignas(sizeof(Value) * ROWS_AT_ONCE) Rows {  // aligned, so that one load fetches them all
    Value at[ROWS_AT_ONCE];
};

template <typename Value>
__device__ Rows<Value> load(const Value* array, int line, int row) {
    return *reinterpret_cast<const Rows<Value>*>(array + (long long)line * N_ROWS + row);
}

struct Tile {
    int first_row, first_feature, first_group, first_plane;
};

constexpr int TILE_CELLS = TILE_FEATURES * TILE_GROUPS * TILE_PLANES * N_BUCKETS;
extern __shared__ int tile_sums[];  // [feature, group, plane, bucket]

// Blocks that read the same rows have neighbouring numbers, so they find them in the cache.
__device__ Tile find_tile(int number) {
    Tile tile;
    tile.first_feature = number % FEATURE_TILES * TILE_FEATURES;
    number /= FEATURE_TILES;
    tile.first_group = number % GROUP_TILES * TILE_GROUPS;
    number /= GROUP_TILES;
    tile.first_plane = number % PLANE_TILES * TILE_PLANES;
    tile.first_row = number / PLANE_TILES * TILE_ROWS;
    return tile;
}

__device__ void add_rows(
    Tile tile, int row, int n_features, const unsigned char* buckets, const Term* planes,
    const int* groups
) {
    // All loads come before the first addition, so that they wait for the memory together.
    Rows<int> row_groups = load(groups, 0, row);
    Rows<Term> terms[TILE_PLANES];
    #pragma unroll
    for (int plane = 0; plane < TILE_PLANES; plane++) {
        terms[plane] = load(planes, min(tile.first_plane + plane, N_PLANES - 1), row);
    }
    Rows<unsigned char> row_buckets[TILE_FEATURES];
    #pragma unroll
    for (int feature = 0; feature < TILE_FEATURES; feature++) {
        row_buckets[feature] = load(buckets, min(tile.first_feature + feature, n_features - 1), row);
    }

    #pragma unroll
    for (int i = 0; i < ROWS_AT_ONCE; i++) {
        int group = row_groups.at[i] - tile.first_group;
        if (group < 0 || group >= TILE_GROUPS) continue;
        #pragma unroll
        for (int feature = 0; feature < TILE_FEATURES; feature++) {
            int first_cell = (feature * TILE_GROUPS + group) * TILE_PLANES * N_BUCKETS;
            int* cell = tile_sums + first_cell + row_buckets[feature].at[i];
            #pragma unroll
            for (int plane = 0; plane < TILE_PLANES; plane++) {
                atomicAdd(cell + plane * N_BUCKETS, (int)terms[plane].at[i]);
            }
        }
    }
}

// Add one of the tile's sums to the wide sums, as wide.py cuts them.
__device__ void hand_on(Tile tile, int cell, int n_features, const int* starts, int* sums) {
    int sum = tile_sums[cell];
    int bucket = cell % N_BUCKETS;
    int plane = tile.first_plane + cell / N_BUCKETS % TILE_PLANES;
    int group = tile.first_group + cell / (N_BUCKETS * TILE_PLANES) % TILE_GROUPS;
    int feature = tile.first_feature + cell / (N_BUCKETS * TILE_PLANES * TILE_GROUPS);
    if (sum == 0 || plane >= N_PLANES || feature >= n_features) return;

    int* low = sums + (long long)(group * N_PLANES + plane) * N_CELLS;
    low += starts[feature] * LANES + bucket;
    if (N_PARTS == 1) {
        atomicAdd(low, sum);
    } else {
        atomicAdd(low, sum & ((1 << HALF_BITS) - 1));
        atomicAdd(low + (long long)N_GROUPS * N_PLANES * N_CELLS, sum >> HALF_BITS);
    }
}

extern "C" __global__ void __launch_bounds__(N_THREADS) add_up(
    const unsigned char* buckets,  // [feature, row]
    const Term* planes,            // [plane, row]
    const int* groups,             // [row]; -1 leaves a row out
    const int* feature_count,      // without the padding
    const int* starts,             // [feature]: its first segment
    int* sums                      // [part, group, plane, segment, lane], zeros at first
) {
    Tile tile = find_tile(blockIdx.x);
    int n_features = *feature_count;
    if (tile.first_feature >= n_features) return;

    for (int cell = threadIdx.x; cell < TILE_CELLS; cell += blockDim.x) tile_sums[cell] = 0;
    __syncthreads();
    for (int row = threadIdx.x * ROWS_AT_ONCE; row < TILE_ROWS; row += blockDim.x * ROWS_AT_ONCE) {
        add_rows(tile, tile.first_row + row, n_features, buckets, planes, groups);
    }
    __syncthreads();
    for (int cell = threadIdx.x; cell < TILE_CELLS; cell += blockDim.x) {
        hand_on(tile, cell, n_features, starts, sums);
    }
}
