//! The check that every weight passes as it is read.

use half::{bf16, f16};

/// It is in this crate, and not generic, so that it is optimised in every build.
pub trait AllFinite: Sized {
    fn all_finite(values: &[Self]) -> bool;
}

macro_rules! all_finite {
    ($type:ty) => {
        impl AllFinite for $type {
            /// Has no early exit, so that the loop vectorises.
            #[inline(never)]
            fn all_finite(values: &[Self]) -> bool {
                values.iter().fold(true, |all, value| all & value.is_finite())
            }
        }
    };
}
all_finite!(f32);
all_finite!(f16);
all_finite!(bf16);
