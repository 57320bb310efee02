// The source of kernels.ptx. After a change, run `.ci/checks/ptx --write`.
//
// Every kernel has the same parameters: it updates each element of `y` from the matching element of `x`
// and the scalar `a`, and ignores what it does not need. No toolkit header is used.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

// Strides count elements.
struct Axis {
    u64 len;
    i64 y_stride;
    i64 x_stride;
};

// The `count` elements to visit. The innermost axis is first; contiguous tensors have only that one, and
// so need no division. Mirrored by `Walk` in kernels.rs.
struct Walk {
    u64 count;
    u64 rank;
    Axis axes[32];
};

struct f16 { u16 bits; };
struct bf16 { u16 bits; };
typedef float f32;

__device__ f32 widen(f32 x) { return x; }
__device__ f32 widen(bf16 x) { return __uint_as_float((u32)x.bits << 16); }
__device__ f32 widen(f16 x) {
    f32 wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}

// Each rounds to the nearest value, ties to even.
__device__ void narrow(f32& y, f32 x) { y = x; }
__device__ void narrow(f16& y, f32 x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x)); }
__device__ void narrow(bf16& y, f32 x) {
    // The instruction for this needs compute capability 8.0.
    u32 bits = __float_as_uint(x);
    bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
    y.bits = is_nan ? (bits >> 16) | 0x40 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

template <typename Update>
__device__ void visit(const Walk& walk, Update update) {
    u64 step = (u64)gridDim.x * blockDim.x;
    for (u64 index = (u64)blockIdx.x * blockDim.x + threadIdx.x; index < walk.count; index += step) {
        i64 y_at = 0, x_at = 0;
        u64 rest = index, axis = 0;
#pragma unroll 1
        for (; axis + 1 < walk.rank; axis++) {
            u64 outer = rest / walk.axes[axis].len;
            i64 position = rest - outer * walk.axes[axis].len;
            y_at += position * walk.axes[axis].y_stride;
            x_at += position * walk.axes[axis].x_stride;
            rest = outer;
        }
        update(y_at + (i64)rest * walk.axes[axis].y_stride, x_at + (i64)rest * walk.axes[axis].x_stride);
    }
}

#define KERNEL(name, Y, X, statement)                                             \
    extern "C" __global__ void name(Y* y, const X* x, u64 a, const Walk walk) {   \
        visit(walk, [=](i64 i, i64 j) { statement; });                            \
    }

#define FACTOR __uint_as_float((u32)a)

#define BY_WIDTH(T)                    \
    KERNEL(fill_##T, T, T, y[i] = a)   \
    KERNEL(copy_##T, T, T, y[i] = x[j])
BY_WIDTH(u8)
BY_WIDTH(u16)
BY_WIDTH(u32)
BY_WIDTH(u64)

// The product is rounded before the sum, as on the host, so that both give the same bits.
#define BY_FLOAT(T)                                                                 \
    KERNEL(axpy_##T, f32, T, y[i] = __fadd_rn(y[i], __fmul_rn(FACTOR, widen(x[j])))) \
    KERNEL(scale_##T, T, T, narrow(y[i], __fmul_rn(FACTOR, widen(y[i]))))
BY_FLOAT(f32)
BY_FLOAT(f16)
BY_FLOAT(bf16)

// In double precision, as on the host: the divisor is a total weight, which need not fit a float.
KERNEL(divide_f32, f32, f32, y[i] = __double2float_rn(__ddiv_rn(y[i], __longlong_as_double(a))))

// Here `y` is one flag. All who write it write the same.
KERNEL(flag_not_finite_f32, u32, u32, if ((x[j] & 0x7f800000) == 0x7f800000) *y = 1)

#define CAST(X, Y) KERNEL(cast_##X##_##Y, Y, X, narrow(y[i], widen(x[j])))
CAST(f32, f16)
CAST(f32, bf16)
CAST(f16, f32)
CAST(f16, bf16)
CAST(bf16, f32)
CAST(bf16, f16)
