//! An adaptive LIRS evictor for ebbpool that resists scans and loops.
