//! Loom models of the shipped ebbpool crates.
//!
//! `cargo loom` runs the models in `tests/`. `cargo mutate` breaks the line that each one guards,
//! as `mutations/` says, and checks that it fails.

// Without the flag every model would compile to nothing, and pass.
const _: () = assert!(
    cfg!(ebbpool_loom) || option_env!("EBBPOOL_EXPECT_LOOM").is_none(),
    "RUSTFLAGS overrides the flags of `cargo loom`; unset it, or add `--cfg ebbpool_loom` to it"
);

#[cfg_attr(ebbpool_loom, path = "model.rs")]
#[cfg_attr(not(ebbpool_loom), path = "mutation.rs")]
mod support;

pub use support::*;
