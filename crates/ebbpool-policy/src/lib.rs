//! The sharing rules of [ebbpool](https://docs.rs/ebbpool), as pure functions.
//!
//! A [`Policy`] divides a budget into a [`Layout`] and sets the [`Terms`] of each request. It has
//! no atomics, threads or I/O: the pool shows it figures and acts on the answer.
//!
//! ```
//! use ebbpool_policy::{Claim, Load, Policy, Unified};
//!
//! let policy = Unified::default();
//! let layout = policy.layout(1000);
//! // Two active tasks, and a cache that holds 200 of its 500 protected bytes.
//! let load = Load { layout, execution: 0, storage: 200, weight: 2 };
//! let terms = policy.terms(&load, &Claim::new(100));
//! assert_eq!((terms.floor, terms.cap), (200, 400));
//! ```

#![forbid(unsafe_code)]

mod elastic;
mod fraction;
mod layout;
mod policy;
mod static_split;
mod unified;

pub use elastic::Elastic;
pub use fraction::FractionError;
pub use layout::Layout;
pub use policy::{Claim, Load, Policy, Terms};
pub use static_split::Static;
pub use unified::Unified;
