//! Loom models of the shipped ebbpool crates.
