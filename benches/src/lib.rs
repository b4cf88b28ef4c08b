//! Benchmarks of ebbpool beside its peers.
