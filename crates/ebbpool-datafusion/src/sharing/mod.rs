//! How the queries and tenants of one budget divide it, and what each has used.

mod share;
mod snapshot;
mod tenant;

pub(crate) use self::share::{Owner, Share, Shares};
pub use self::snapshot::{QuerySnapshot, Snapshot, TenantSnapshot};
pub use self::tenant::Tenant;
