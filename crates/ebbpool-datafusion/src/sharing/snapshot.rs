use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use ebbpool::stats::ByteSize;

use super::share::{Share, Shares};
use super::tenant::Account;

/// The tenants and running queries of a [`Budget`](crate::Budget). It prints as a line for each.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Snapshot {
    /// In the order in which they were added.
    pub tenants: Vec<TenantSnapshot>,
    /// In the order in which they started.
    pub queries: Vec<QuerySnapshot>,
    /// The bytes that all queries have written to spill files, those that have ended included.
    pub spilled: u64,
}

/// A tenant in a [`Snapshot`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct TenantSnapshot {
    /// The name that it was given.
    pub name: String,
    /// Its weight among tenants.
    pub weight: u16,
    /// The most that its queries may reserve together.
    pub limit: Option<u64>,
    /// The bytes that they have reserved.
    pub held: u64,
    /// The bytes that they have written to spill files, those that have ended included.
    pub spilled: u64,
}

/// A running query in a [`Snapshot`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct QuerySnapshot {
    /// The name that it was given, or `query` and a number.
    pub name: String,
    /// The name of its tenant.
    pub tenant: Option<String>,
    /// Its weight among its tenant's queries, or else among tenants.
    pub weight: u16,
    /// The bytes that it has reserved.
    pub held: u64,
    /// The bytes that it has written to spill files.
    pub spilled: u64,
}

impl Shares {
    pub(crate) fn snapshot(&self) -> Snapshot {
        // Upgraded outside the lock, which a share takes as it is dropped.
        let queries: Vec<_> = self.queries.lock().values().cloned().collect();
        let queries: Vec<_> = queries.iter().filter_map(Weak::upgrade).collect();
        let tenants: Vec<_> = self.tenants.lock().iter().filter_map(Weak::upgrade).collect();
        let tenants = tenants.iter().map(|account| {
            let is_own =
                |it: &&Arc<Share>| it.owner.account.iter().any(|it| Arc::ptr_eq(it, account));
            account.snapshot(queries.iter().filter(is_own).map(|query| query.task.held()).sum())
        });
        Snapshot {
            tenants: tenants.collect(),
            queries: queries.iter().map(|query| query.snapshot()).collect(),
            spilled: self.totals.spilled.load(Relaxed),
        }
    }
}

impl Account {
    fn snapshot(&self, held: u64) -> TenantSnapshot {
        let (tenant, spilled) = (self.tenant.clone(), self.totals.spilled.load(Relaxed));
        TenantSnapshot {
            name: tenant.name,
            weight: tenant.weight,
            limit: tenant.limit,
            held,
            spilled,
        }
    }
}

impl Share {
    pub(crate) fn snapshot(&self) -> QuerySnapshot {
        QuerySnapshot {
            name: self.name.clone(),
            tenant: self.owner.account.as_ref().map(|account| account.tenant.name.clone()),
            weight: self.owner.weight,
            held: self.task.held(),
            spilled: self.totals.spilled.load(Relaxed),
        }
    }

    /// A sentence about the query and its tenant, for its error.
    pub(crate) fn describe(&self) -> String {
        let QuerySnapshot { name, weight, spilled, .. } = self.snapshot();
        let query =
            format!("Query {name:?}, of weight {weight}, had spilled {}", ByteSize(spilled));
        let Some(account) = &self.owner.account else { return query };
        let TenantSnapshot { name, weight, spilled, .. } = account.snapshot(0);
        format!(
            "{query}, and its tenant {name:?}, of weight {weight}, {} in all",
            ByteSize(spilled)
        )
    }
}

impl fmt::Display for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.tenants.iter().try_for_each(|tenant| writeln!(f, "{tenant}"))?;
        self.queries.iter().try_for_each(|query| writeln!(f, "{query}"))
    }
}

impl fmt::Display for TenantSnapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tenant {:?}: weight {}, holds {}", self.name, self.weight, ByteSize(self.held))?;
        self.limit.iter().try_for_each(|&limit| write!(f, " of {}", ByteSize(limit)))?;
        write!(f, ", has spilled {}", ByteSize(self.spilled))
    }
}

impl fmt::Display for QuerySnapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "query {:?}", self.name)?;
        self.tenant.iter().try_for_each(|tenant| write!(f, " of {tenant:?}"))?;
        let [held, spilled] = [self.held, self.spilled].map(ByteSize);
        write!(f, ": weight {}, holds {held}, has spilled {spilled}", self.weight)
    }
}
