//! The networks. They know nothing of files, devices or caches.

/// Returns an error unless each of the config's fields is from 1 to `$max`.
macro_rules! check_fields {
    ($config:ident, $max:ident: $($field:ident),+) => {
        crate::checkpoint::check_sizes($max, &[$((stringify!($field), $config.$field)),+])?
    };
}

pub mod denoisers;
pub mod text;
pub mod vae;
pub mod vision;
