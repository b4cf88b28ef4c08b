//! The sharing rules of ebbpool, as pure functions.
