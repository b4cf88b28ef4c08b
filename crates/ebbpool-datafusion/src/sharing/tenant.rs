use std::sync::atomic::AtomicU64;

use ebbpool::{Elastic, MAX_BUDGET, Pool};

/// A user of a service, whose queries have one weight and one limit together.
///
/// See [`Budget::for_tenant`](crate::Budget::for_tenant).
#[derive(Debug, Clone)]
#[must_use]
pub struct Tenant {
    pub(super) name: String,
    pub(super) weight: u16,
    pub(super) limit: Option<u64>,
}

impl Tenant {
    /// A tenant with a weight of 1 and no limit.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), weight: 1, limit: None }
    }

    /// Makes it count as this many tenants, however many queries it runs. The least is 1.
    pub fn weight(self, weight: u16) -> Self {
        Self { weight: weight.max(1), ..self }
    }

    /// The most that its queries may reserve together. They spill to keep within it.
    pub fn limit(self, bytes: u64) -> Self {
        Self { limit: Some(bytes.min(MAX_BUDGET)), ..self }
    }
}

/// What the queries of a budget or of a tenant come to. Relaxed: pools decide what is granted.
#[derive(Debug, Default)]
pub(super) struct Totals {
    /// What their spilling operators hold.
    pub(super) buffered: AtomicU64,
    /// The sum of the weights that divide the memory.
    pub(super) weights: AtomicU64,
    pub(super) spilled: AtomicU64,
}

/// A tenant in a budget.
#[derive(Debug)]
pub(super) struct Account {
    pub(super) tenant: Tenant,
    /// If it has a limit, every reservation of its queries is made here as well.
    pub(super) pool: Option<Pool>,
    pub(super) totals: Totals,
}

impl Account {
    pub(super) fn new(tenant: Tenant) -> Self {
        let pool = tenant.limit.map(|limit| {
            let policy = Elastic::new(0.0).expect("0 is a valid fraction");
            let pool = Pool::builder(limit).name(format!("tenant {}", tenant.name)).policy(policy);
            pool.build().expect("the limit is at most the largest budget")
        });
        Self { tenant, pool, totals: Totals::default() }
    }
}
