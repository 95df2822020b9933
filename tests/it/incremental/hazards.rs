//! The building blocks of generated programs: what a careless cut would change.

/// A piece of a program. `@` stands for its number, `$` for a value from 40 to 63 that edits change, and `#` for a call
/// of an earlier piece. Every piece offers `long use@(long)`. `DATA` marks a variable of the device.
pub struct Hazard {
    pub header: &'static str,
    /// Goes into one unit.
    pub first: &'static str,
    /// Goes into another.
    pub second: &'static str,
}

const fn defined(first: &'static str) -> Hazard {
    Hazard { header: "long use@(long x);", first, second: "" }
}

const fn inline(header: &'static str, first: &'static str) -> Hazard {
    Hazard { header, first, second: "" }
}

pub const PRELUDE: &str = r#"#define OUTLINE __attribute__((noinline))
#define WEAK __attribute__((weak))
#if __HIP__ || __CUDA__
#define DATA __device__
#else
#define DATA
#endif
#ifdef __HIP__
#define REGISTERS(n) asm volatile("v_mov_b32 v" #n ", 0\n s_mov_b32 s" #n ", 0" ::: "v" #n, "s" #n)
#else
#define REGISTERS(n)
#endif
#ifdef __gfx942__
#define ACCUMULATORS(n) asm volatile("v_accvgpr_write_b32 a" #n ", 0" ::: "a" #n)
#else
#define ACCUMULATORS(n)
#endif
typedef long (*Fn)(long);
inline void *operator new(__SIZE_TYPE__, void *place) { return place; }
static DATA long state;
template <class T> long again(T &seen, T now) { long same = seen == now; seen = now; return same * 1000; }
"#;

pub const ANYWHERE: &[Hazard] = &[
    // A global, and a file static whose name every unit has.
    inline("extern DATA long total@; static long use@(long x) { return total@ += x; }", "DATA long total@ = $;"),
    defined("long use@(long x) { return state += x + $ + #; }"),
    // The address of a function, which is only compared: a static one, an inline one and an exported one.
    inline(
        "Fn get@(); extern DATA Fn seen@; static long use@(long) { return again(seen@, get@()); }",
        "static long f@(long x) { return x + $; } Fn get@() { return f@; } DATA Fn seen@;",
    ),
    inline(
        "inline long f@(long x) { return x + 1; } extern DATA Fn seen@; static long use@(long) { return again(seen@, f@); }",
        "DATA Fn seen@;",
    ),
    inline(
        "long f@(long); extern DATA Fn seen@; static long use@(long x) { return again(seen@, f@) + f@(x); }",
        "long f@(long x) { return x - $; } DATA Fn seen@ = f@;",
    ),
    // The statics of inline functions and templates, and a header's static behind an inline function.
    inline("OUTLINE inline long use@(long x) { static long n = @; return n += x; }", ""),
    inline(
        "template <int N> struct Box@ { static DATA long n; }; template <int N> DATA long Box@<N>::n = N;
         static long use@(long x) { return Box@<1>::n += x; }",
        "",
    ),
    inline("static DATA long flag@; OUTLINE inline long use@(long x) { return flag@ += x; }", ""),
    // Copies of inline functions that differ with their units' flags: called, in a virtual table, and testing for NaN.
    inline("OUTLINE inline long use@(long x) { return x + FLAVOUR; }", ""),
    inline(
        "struct Kind@ { OUTLINE virtual long of() { return FLAVOUR; } };
         static long use@(long) { Kind@ kind, *volatile hidden = &kind; return hidden->of(); }",
        "",
    ),
    inline(
        "OUTLINE inline long odd@(volatile long *bits) { double x = __builtin_bit_cast(double, +*bits); return x != x; }
         static long use@(long) { volatile long bits = -1; return odd@(&bits); }",
        "",
    ),
    // A weak function and a weak variable that are overridden; two weak functions; a weak reference.
    Hazard {
        header: "long use@(long x); extern DATA long limit@;",
        first: "WEAK long hook@(long) { return -1; } WEAK DATA long limit@ = 5;
                long use@(long x) { return hook@(x) + limit@++; }",
        second: "long hook@(long x) { return state += x; } DATA long limit@ = 900;",
    },
    Hazard {
        header: "long pick@(long); WEAK long maybe@(long); static long use@(long x) { return pick@(x) + maybe@(x); }",
        first: "WEAK long pick@(long x) { return x + $; } long maybe@(long x) { return x * 2; }",
        second: "WEAK long pick@(long x) { return state += x; }",
    },
    // The addresses of constants: a table, a string, an inline variable, and an inline function's string.
    inline(
        "const long *table@(); const char *text@(); extern DATA const long *seen@; extern DATA const char *read@;
         static long use@(long x) { return again(seen@, table@()) + again(read@, text@()) + table@()[x & 1] + *text@(); }",
        "static const long data@[] = {$, 4}; const long *table@() { return data@; } DATA const long *seen@;
         const char *text@() { return \"$ text\"; } DATA const char *read@;",
    ),
    inline(
        "inline constexpr long primes@[] = {2, 3, 5, 7}; extern DATA const long *seen@;
         static long use@(long x) { return again(seen@, &primes@[0]) + primes@[x & 3]; }",
        "DATA const long *seen@;",
    ),
    inline(
        "inline const char *word@() { return \"word\"; } extern DATA const char *seen@;
         static long use@(long) { return again(seen@, word@()); }",
        "DATA const char *seen@;",
    ),
    // A table of strings.
    defined(
        "DATA const char *names@[] = {\"$\", \"one\", \"two\", \"three\"}; long use@(long x) { return *names@[x & 3]; }",
    ),
    // A variable that is reached only through another one's initial value.
    inline(
        "extern DATA long *via@; static long use@(long x) { return *via@ += x; }",
        "static DATA long cells@[4] = {1, $}; DATA long *via@ = &cells@[1];",
    ),
    // An indirect call through a variable that one kernel sets and the next one reads.
    inline(
        "extern DATA Fn next@; static long mine@(long x) { return state += x; }
         static long use@(long x) { Fn f = next@; next@ = mine@; return f(x); }",
        "static long start@(long x) { REGISTERS($); return x * $; } DATA Fn next@ = start@;",
    ),
    // A virtual call on an object that another kernel made. No class derives from the one with a key function, whose
    // unit may be built with -fno-rtti.
    inline(
        "struct Shape@ { long n = 0; virtual long grow(long) { return 0; } };
         struct Circle@ : Shape@ { long grow(long x) override; }; extern DATA Shape@ *last@; extern DATA long room@[4];
         struct Square@ : Shape@ { long grow(long x) override { return n += x * x; } };
         static long use@(long x) {
           long grown = last@ ? last@->grow(x) : 0;
           last@ = x & 1 ? (Shape@ *)new (room@) Square@ : new (room@) Circle@;
           return grown; }",
        "long Circle@::grow(long x) { REGISTERS($); return n += x + $; } DATA Shape@ *last@; DATA long room@[4];",
    ),
    // A constant table of functions, one of which has a stack.
    defined(
        "static long a@(long x) { return state += x; }
         static long b@(long x) { volatile int cells[$]; cells[$ - 1] = x; ACCUMULATORS($); return cells[$ - 1] ^ #; }
         static const Fn table@[] = {a@, b@}; long use@(long x) { return table@[x & 1](x); }",
    ),
    // A callback, which is also called directly.
    Hazard {
        header: "long apply@(Fn, long), back@(long); static long use@(long x) { return apply@(back@, x) + back@(x); }",
        first: "OUTLINE long apply@(Fn f, long x) { return f(x) + f(x + 1); }",
        second: "long back@(long x) { REGISTERS($); return state += x; }",
    },
    // Recursion through pointers, across two files.
    Hazard {
        header: "long ping@(long), pong@(long); extern DATA Fn turn@[2]; static long use@(long x) { return turn@[x & 1](3); }",
        first: "long ping@(long n) { return n ? turn@[1](n - 1) * 3 : $; } DATA Fn turn@[2] = {ping@, pong@};",
        second: "long pong@(long n) { REGISTERS($); return n ? turn@[0](n - 1) + n : state; }",
    },
    defined("long use@(long x) { return x * $ + #; }"),
    // A callback and a virtual call that only the link can resolve.
    Hazard {
        header: "long apply@(Fn, long); static long mine@(long x) { return x ^ FLAVOUR; }
                 struct Base@ { virtual long of(long x) { return x; } }; long ask@(Base@ *, long);
                 struct Known@ : Base@ { long of(long x) override { return 5 * x; } };
                 static long use@(long x) { Known@ known; return apply@(mine@, x) + ask@(&known, x); }",
        first: "long apply@(Fn f, long x) { return f(x + $); }",
        second: "long ask@(Base@ *base, long x) { return base->of(x); }",
    },
    // A deep chain of calls, and a frame of over 16 KiB. No run needs that frame, since ROCm might not give it.
    defined(
        "template <int N> OUTLINE long step@(long x) { volatile long cells[N + 1]; cells[N] = x;
           if constexpr (N > 0) x = step@<N - 1>(x + 1); return x + cells[N]; }
         OUTLINE static long wide@(long x) { volatile int cells[110 * $]; cells[x & 4095] = 1; return cells[7]; }
         long use@(long x) { return x == -77777 ? wide@(x) : step@<10>(x); }",
    ),
    // Floating point, whose rounding depends on which operations LLVM sees together and fuses.
    Hazard {
        header: "float product@(float, float), sum@(float, float);
                 static long use@(long x) { return __builtin_bit_cast(int, sum@(product@(x + 0.1f, 0.7f), -0.07f)); }",
        first: "float product@(float a, float b) { return a * b * 1.$f; }",
        second: "float sum@(float a, float b) { return a + b; }",
    },
    // A constant argument, which all calls pass but one that only the link finds to be dead.
    Hazard {
        header: "float scale@(float, float); bool on@(); extern DATA volatile float factor@;
                 static long use@(long x) {
                   volatile float own = x; if (on@()) own = scale@(own, factor@);
                   return __builtin_bit_cast(int, scale@(own * 7.7f, 0.17f)); }",
        first: "float scale@(float x, float c) { return x * c * 3.$f + 1; } DATA volatile float factor@;",
        second: "bool on@() { return false; }",
    },
];

/// Aliases of a function and of a variable. The former's address is the function's. PTX has no alias of a variable.
pub const ALIASES: Hazard = inline(
    "extern \"C\" { long real@(long), other@(long); extern DATA long twin@; } extern DATA Fn seen@;
     static long use@(long x) { return other@(x) + twin@++ + again(seen@, x & 1 ? real@ : other@); }",
    "extern \"C\" { DATA long cell@ = $; long real@(long x) { return cell@ += x; }
     long other@(long) __attribute__((alias(\"real@\"))); extern DATA long twin@ __attribute__((alias(\"cell@\"))); }
     DATA Fn seen@;",
);

pub const ON_THE_CPU: &[Hazard] = &[
    // A static with a guard.
    inline(
        "long seed@(); OUTLINE inline long use@(long x) { static long n = seed@(); return n += x; }",
        "long seed@() { return state += $; }",
    ),
    // Constructors, whose order shows.
    Hazard {
        header: "extern long order@; static long use@(long) { return order@; }
                 struct Step@ { Step@(long n) { order@ = order@ * 7 + n; } };",
        first: "long order@ = 1; Step@ one@($);",
        second: "Step@ two@(3);",
    },
    // The OpenMP runtime calls back into a helper.
    defined(
        "long use@(long x) {\n long sum = 0;\n_Pragma(\"omp parallel for reduction(+: sum) num_threads(2)\")
         for (int i = 0; i < 9; i++) sum += i * x + $;\n return state += sum; }",
    ),
    // The lock of a critical section, which each user defines.
    inline(
        "extern long count@; static long use@(long x) {\n_Pragma(\"omp critical\")\ncount@ += x; return count@; }",
        "long count@ = $;",
    ),
    // A table of labels. Unless the function is static, clang's OpenMP optimiser makes a copy that jumps into the original.
    defined(
        "static long jump@(long x) { static void *const to[] = {&&even, &&odd}; goto *to[x & 1]; even: return #; odd: return $; }
         long use@(long x) { return jump@(x); }",
    ),
    // An exception that crosses units.
    inline(
        "struct Oops@ { long n; }; void fail@(long);
         static long use@(long x) { try { fail@(x); } catch (const Oops@ &oops) { return oops.n; } return 0; }",
        "void fail@(long x) { throw Oops@{state += x + $}; }",
    ),
    // Atomics, a choice between addresses, and a variadic call.
    defined(
        "static long left@, right@ = $; OUTLINE static long sum@(int n, ...) {
           __builtin_va_list list; __builtin_va_start(list, n); long *p = __builtin_va_arg(list, long *);
           __builtin_va_end(list); return *p += n; }
         long use@(long x) { return __atomic_add_fetch(x & 1 ? &left@ : &right@, x, __ATOMIC_SEQ_CST) + sum@(2, &state) + #; }",
    ),
];

pub const ON_A_GPU: &[Hazard] = &[
    // Shared memory that a caller and a function behind a pointer both use, and some that each has for itself.
    inline(
        "inline __shared__ volatile int tile@[3]; static __shared__ volatile int own@[5]; extern DATA Fn hook@;
         static long use@(long x) { tile@[1] = x, own@[0] = 2, own@[4] = 3; x = hook@(x); return x + tile@[2] + own@[0] * own@[4]; }",
        "static __shared__ volatile int more@[$];
         static long f@(long x) { more@[0] = more@[$ - 1] = 7; tile@[2] = tile@[1] + 1; return more@[0] + x; } DATA Fn hook@ = f@;",
    ),
    // Shared memory two calls behind a pointer, which is also reached directly.
    Hazard {
        header: "long deep@(long); extern DATA Fn hook@; static long use@(long x) { return x & 1 ? hook@(x) : deep@(x); }",
        first: "static __shared__ volatile long cells@[$]; OUTLINE long deep@(long x) { cells@[$ - 1] = x; return cells@[$ - 1] + 1; }",
        second: "static long f@(long x) { REGISTERS($); return deep@(x) * 2; } DATA Fn hook@ = f@;",
    },
    // Shared memory with no pointer in the way.
    defined("static __shared__ volatile char bytes@[$]; OUTLINE long use@(long x) { bytes@[$ - 1] = x; return bytes@[$ - 1]; }"),
];
