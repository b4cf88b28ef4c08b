//! The block cache of ebbpool and its pluggable eviction.
