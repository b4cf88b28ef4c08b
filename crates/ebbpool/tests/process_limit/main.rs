//! The process limit, on a simulated process: the tests say what it uses, through the hooks.

mod shedding;
mod sizing;
mod stopping;
mod support;
