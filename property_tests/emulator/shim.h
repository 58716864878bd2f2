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

// CUDA has all of math.h, for float and for double, and these besides.
template <class Real> Real rsqrt(Real x) { return 1 / sqrt(x); }
inline float rsqrtf(float x) { return (1 + 0x1p-22f) / sqrtf(x); }  // CUDA's may be 2 ulps off
template <class Real> Real normcdf(Real x) { return erfc(-x * Real(M_SQRT1_2)) / 2; }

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

// CuPy compiles with -ftz=true. This is the same for the calling thread, but it also flushes
// doubles, which a GPU never does. So it is only for float kernels, whose few doubles are sums.
inline void flush_denormals() {
#if defined(__x86_64__)
    constexpr unsigned RESULTS_TO_ZERO = 1 << 15, OPERANDS_TO_ZERO = 1 << 6;
    __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | RESULTS_TO_ZERO | OPERANDS_TO_ZERO);
#elif defined(__aarch64__)
    constexpr unsigned long long BOTH_TO_ZERO = 1 << 24;
    unsigned long long control;
    asm volatile("mrs %0, fpcr" : "=r"(control));
    asm volatile("msr fpcr, %0" : : "r"(control | BOTH_TO_ZERO));
#else
#error "the emulator flushes denormals only on x86-64 and 64-bit Arm"
#endif
}

// Whether an array with items of that size, or for 0 an integer, may be passed as a `Parameter`.
template <class Parameter> bool suits(long long size) {
    using Item = std::remove_pointer_t<Parameter>;
    if (!std::is_pointer_v<Parameter>) return size == 0 && sizeof(Item) == 8;
    return std::is_class_v<Item> ? size > 0 : size == sizeof(Item);
}

// Returns what went wrong, if anything did.
template <class... Parameters> const char* launch(
    void (*kernel)(Parameters...), unsigned char* shared, bool is_float,
    int blocks, int threads, int bytes, int count, const long long* words, const long long* sizes
) {
    if (count != sizeof...(Parameters)) return "the number of arguments is wrong";
    if (!(suits<Parameters>(*sizes++) && ...)) return "an argument has the wrong type";
    gridDim.x = blocks, blockDim.x = threads;
    memset(shared + bytes, POISON, GUARD);

    auto run = [&]<size_t... n>(std::index_sequence<n...>) {
        if (is_float) flush_denormals();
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
        return shim::launch(                                                                      \
            name, (unsigned char*)shared, sizeof(real) == 4, blocks, threads, bytes, count, words, sizes \
        );                                                                                        \
    }
#define SHARED_MEMORY(Item) Item shared[(shim::MOST_SHARED + shim::GUARD) / sizeof(Item)];
