//! Spill files for ebbpool: a quota, checksums and nothing left behind.
