//! Choosing an instruction set, and moving values in and out of vectors.

use fearless_simd::prelude::*;
use fearless_simd::{Fallback, Level, f32x16, u16x32, u32x8, u32x16};
use half::{bf16, f16};

pub(crate) const LANES: usize = 16;

/// An instruction set that this CPU is known to have.
#[derive(Clone, Copy, Debug)]
pub struct Isa(pub(super) Token);

#[derive(Clone, Copy, Debug)]
pub(super) enum Token {
    #[cfg(target_arch = "x86_64")]
    Avx512(fearless_simd::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(fearless_simd::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(fearless_simd::Neon),
    Portable(Fallback),
}

impl Isa {
    /// Every instruction set that this CPU can run, fastest first.
    pub fn available() -> Vec<Self> {
        let level = Level::new();
        let tokens = [
            #[cfg(target_arch = "x86_64")]
            level.as_avx512().map(Token::Avx512),
            #[cfg(target_arch = "x86_64")]
            level.as_avx2().map(Token::Avx2),
            #[cfg(target_arch = "aarch64")]
            level.as_neon().map(Token::Neon),
            Some(Token::Portable(Fallback::new())),
        ];
        tokens.into_iter().flatten().map(Self).collect()
    }

    pub fn best() -> Self {
        Self::available()[0]
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Token::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(_) => "avx2",
            #[cfg(target_arch = "aarch64")]
            Token::Neon(_) => "neon",
            Token::Portable(_) => "portable",
        }
    }
}

/// Compiles `$body` once for each instruction set and runs the chosen one. Whatever it calls with
/// `$simd` must be `#[inline(always)]`, or that code is compiled without the instructions.
macro_rules! vectorized {
    ($isa:expr, $simd:ident => $body:expr) => {{
        use $crate::cpu::simd::Token;
        match $isa.0 {
            #[cfg(target_arch = "x86_64")]
            Token::Avx512($simd) => vectorized!(@on $simd => $body),
            #[cfg(target_arch = "x86_64")]
            Token::Avx2($simd) => vectorized!(@on $simd => $body),
            #[cfg(target_arch = "aarch64")]
            Token::Neon($simd) => vectorized!(@on $simd => $body),
            Token::Portable($simd) => vectorized!(@on $simd => $body),
        }
    }};
    (@on $simd:ident => $body:expr) => {
        fearless_simd::Simd::vectorize($simd, #[inline(always)] || $body)
    };
}

/// `self · factor + term`, rounded once.
///
/// The portable fallback has no such instruction and spends thousands of lines of IR on one.
/// `vectorize` is a function that LLVM may decline to inline, so that code is compiled only once.
pub(super) trait Fma<S: Simd> {
    fn fma(
        self,
        factor: impl SimdInto<f32x16<S>, S>,
        term: impl SimdInto<f32x16<S>, S>,
    ) -> f32x16<S>;
}

impl<S: Simd> Fma<S> for f32x16<S> {
    #[inline(always)]
    fn fma(self, factor: impl SimdInto<Self, S>, term: impl SimdInto<Self, S>) -> Self {
        fused(self, factor.simd_into(self.simd), term.simd_into(self.simd))
    }
}

/// Apart from `fma`, so that there is one closure for all types of operand.
#[inline(always)]
fn fused<S: Simd>(x: f32x16<S>, factor: f32x16<S>, term: f32x16<S>) -> f32x16<S> {
    x.simd.vectorize(
        #[inline(always)]
        move || x.mul_add_precise(factor, term),
    )
}

/// Loads the sixteen values from `i`; lanes past the end of `values` are zero.
#[inline(always)]
pub(super) fn load<S: Simd>(simd: S, values: &[f32], i: usize) -> f32x16<S> {
    match values[i..].first_chunk() {
        Some(lanes) => f32x16::load_array_ref(simd, lanes),
        None => f32x16::load_array(simd, padded(&values[i..])),
    }
}

#[cold]
fn padded(tail: &[f32]) -> [f32; LANES] {
    let mut lanes = [0.0; LANES];
    lanes[..tail.len()].copy_from_slice(tail);
    lanes
}

/// Stores sixteen values at `i`; lanes past the end of `values` are dropped.
#[inline(always)]
pub(super) fn store<S: Simd>(vector: f32x16<S>, values: &mut [f32], i: usize) {
    match values[i..].first_chunk_mut() {
        Some(lanes) => vector.store_array(lanes),
        None => truncated(vector.to_array(), &mut values[i..]),
    }
}

#[cold]
fn truncated(lanes: [f32; LANES], tail: &mut [f32]) {
    tail.copy_from_slice(&lanes[..tail.len()]);
}

/// The offsets of the vectors that cover `length` values.
#[inline(always)]
pub(super) fn vectors(length: usize) -> impl Iterator<Item = usize> {
    (0..length.div_ceil(LANES)).map(|vector| vector * LANES)
}

/// Asks for a cache line in L2. Any address will do.
#[inline(always)]
pub(super) fn prefetch<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 CPU has SSE.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(_address.cast());
    }
}

#[inline(always)]
pub(super) fn prefetch_to_l1<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as above.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(_address.cast());
    }
}

/// A type whose finite values become f32 exactly.
pub(super) trait Widen: Copy {
    const IS_NARROW: bool = true;

    fn widen<S: Simd>(simd: S, lanes: &[Self; LANES]) -> f32x16<S>;

    /// The same lanes in whichever order is quickest.
    #[inline(always)]
    fn widen_shuffled<S: Simd>(simd: S, lanes: &[Self; LANES]) -> f32x16<S> {
        Self::widen(simd, lanes)
    }

    /// Puts lanes back from that order.
    #[inline(always)]
    fn unshuffle<S: Simd>(lanes: f32x16<S>) -> f32x16<S> {
        lanes
    }
}

impl Widen for f32 {
    const IS_NARROW: bool = false;

    #[inline(always)]
    fn widen<S: Simd>(simd: S, lanes: &[Self; LANES]) -> f32x16<S> {
        f32x16::load_array_ref(simd, lanes)
    }
}

impl Widen for bf16 {
    #[inline(always)]
    fn widen<S: Simd>(simd: S, lanes: &[Self; LANES]) -> f32x16<S> {
        (u32x16::from_fn(simd, |lane| lanes[lane].to_bits().into()) << 16).bitcast()
    }

    /// With AVX2, the even lanes and then the odd ones, which takes half the instructions.
    #[inline(always)]
    fn widen_shuffled<S: Simd>(simd: S, lanes: &[Self; LANES]) -> f32x16<S> {
        if const { S::f32s::LEN != LANES / 2 } {
            return Self::widen(simd, lanes);
        }
        let pairs = u32x8::load_array(simd, bytemuck::cast(*lanes));
        (pairs << 16).combine(pairs & 0xffff_0000).bitcast()
    }

    #[inline(always)]
    fn unshuffle<S: Simd>(lanes: f32x16<S>) -> f32x16<S> {
        if const { S::f32s::LEN != LANES / 2 } {
            return lanes;
        }
        let (even, odd) = lanes.split();
        even.zip_low(odd).combine(even.zip_high(odd))
    }
}

/// Sixteen of these are two inputs of a bf16 strip, which become the pairs that `vdpbf16ps` takes.
impl Widen for [bf16; 2] {
    #[inline(always)]
    fn widen<S: Simd>(simd: S, lanes: &[Self; LANES]) -> f32x16<S> {
        let (even, odd) = u16x32::load_array(simd, bytemuck::cast(*lanes)).split();
        even.zip_low(odd).combine(even.zip_high(odd)).bitcast()
    }
}

impl Widen for f16 {
    #[inline(always)]
    fn widen<S: Simd>(simd: S, lanes: &[Self; LANES]) -> f32x16<S> {
        widen_f16_bits(u32x16::from_fn(simd, |lane| lanes[lane].to_bits().into()))
    }
}

#[inline(always)]
pub(super) fn widen_f16_bits<S: Simd>(bits: u32x16<S>) -> f32x16<S> {
    const EXPONENT_ONE: u32 = 1 << 23;
    let magnitude = (bits & 0x7fff) << 13;
    let normal: f32x16<S> = (magnitude + (127 - 15) * EXPONENT_ONE).bitcast();
    // Read as normal, a subnormal gains a leading one and is halved.
    let subnormal = (normal + normal) - f16::MIN_POSITIVE.to_f32_const();
    let magnitude: u32x16<S> = magnitude.simd_lt(EXPONENT_ONE).select(subnormal, normal).bitcast();
    (magnitude | ((bits & 0x8000) << 16)).bitcast()
}

/// Widens whole vectors.
pub(super) fn widen_into<W: Widen>(isa: Isa, narrow: &[W], wide: &mut [f32]) {
    vectorized!(isa, simd => for (wide, narrow) in wide.as_chunks_mut().0.iter_mut().zip(narrow.as_chunks().0) {
        W::widen(simd, narrow).store_array(wide);
    })
}
