// Just enough of CUDA to run the generated kernels on a CPU. Each thread of a block is a real
// thread, __syncthreads is a real barrier, and blocks run one after another.

#include <math.h>
#include <pthread.h>
#include <string.h>

#include <type_traits>
#include <utility>

#define __device__
#define __global__
#define __shared__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(threads)

struct Index {
    unsigned x;
};
static thread_local Index threadIdx, blockIdx;
static Index blockDim, gridDim;

// pthread_barrier_t is not on every system.
static void __syncthreads() {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static pthread_cond_t all_here = PTHREAD_COND_INITIALIZER;
    static unsigned waiting, round;
    pthread_mutex_lock(&lock);
    if (++waiting == blockDim.x) {
        waiting = 0, round++;
        pthread_cond_broadcast(&all_here);
    } else for (const unsigned mine = round; mine == round;) pthread_cond_wait(&all_here, &lock);
    pthread_mutex_unlock(&lock);
}

namespace shim {

constexpr int MOST_SHARED = 1 << 18, GUARD = 1 << 12, POISON = 0xFF;  // which reads as NaN

// Whether an array with items of that size, or for 0 an integer, may be passed as a `Parameter`.
template <class Parameter> bool suits(long long size) {
    using Item = std::remove_pointer_t<Parameter>;
    if (!std::is_pointer_v<Parameter>) return size == 0 && sizeof(Item) == 8;
    return std::is_class_v<Item> ? size > 0 : size == sizeof(Item);
}

// Returns what went wrong, if anything did.
template <class... Parameters> const char* launch(
    void (*kernel)(Parameters...), unsigned char* shared,
    int blocks, int threads, int bytes, int count, const long long* words, const long long* sizes
) {
    if (count != sizeof...(Parameters)) return "the number of arguments is wrong";
    if (!(suits<Parameters>(*sizes++) && ...)) return "an argument has the wrong type";
    gridDim.x = blocks, blockDim.x = threads;
    memset(shared + bytes, POISON, GUARD);

    auto run = [&]<size_t... n>(std::index_sequence<n...>) {
        for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) {
            if (threadIdx.x == 0) memset(shared, POISON, bytes);
            __syncthreads();
            kernel(Parameters(words[n])...);
            __syncthreads();
        }
    };
    struct Thread {
        pthread_t handle;
        unsigned number;
        decltype(run)* work;
    } all[1024];
    for (int number = 0; number < threads; number++) {
        all[number].number = number, all[number].work = &run;
        pthread_create(&all[number].handle, nullptr, [](void* own) -> void* {
            threadIdx.x = static_cast<Thread*>(own)->number;
            (*static_cast<Thread*>(own)->work)(std::index_sequence_for<Parameters...>());
            return nullptr;
        }, all + number);
    }
    for (int number = 0; number < threads; number++) pthread_join(all[number].handle, nullptr);

    for (int at = bytes; at < bytes + GUARD; at++) {
        if (shared[at] != POISON) return "it wrote past its shared memory";
    }
    return nullptr;
}

}  // namespace shim

#define EXPORT_KERNEL(name)                                                                       \
    extern "C" const char* launch_##name(                                                         \
        int blocks, int threads, int bytes, int count, long long* words, long long* sizes         \
    ) {                                                                                           \
        return shim::launch(name, (unsigned char*)shared, blocks, threads, bytes, count, words, sizes); \
    }
#define EXPORT_KERNELS(first, second)                                 \
    Pack shared[(shim::MOST_SHARED + shim::GUARD) / sizeof(Pack)];    \
    EXPORT_KERNEL(first) EXPORT_KERNEL(second)
