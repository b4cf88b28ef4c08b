//! One memory budget for a data engine, shared by running work and cached blocks.
