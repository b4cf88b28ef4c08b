//! How much of a budget the operators of one query may fill with rows.
//!
//! DataFusion's own operators can neither wait nor make others spill. So ours keep to half of the
//! budget, and of a tenant's limit. Once more of that half is wanted than there is, tenants divide
//! it by their weights, and a tenant's queries divide its part by theirs.

use std::collections::BTreeMap;
use std::iter;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use ebbpool::{KIB, Pool, Task};
use ebbpool_sync::Mutex;

use super::tenant::{Account, Tenant, Totals};

/// The shares of one budget.
#[derive(Debug, Default)]
pub(crate) struct Shares {
    pub(super) totals: Totals,
    pub(super) tenants: Mutex<Vec<Weak<Account>>>,
    pub(super) queries: Mutex<BTreeMap<u64, Weak<Share>>>,
    /// Relaxed: it only tells the queries apart.
    next: AtomicU64,
}

/// In whose name queries run.
#[derive(Debug, Clone)]
pub(crate) struct Owner {
    pub(crate) name: Option<Arc<str>>,
    pub(crate) weight: u16,
    pub(super) account: Option<Arc<Account>>,
}

impl Default for Owner {
    fn default() -> Self {
        Self { name: None, weight: 1, account: None }
    }
}

impl Owner {
    pub(crate) fn join(&mut self, shares: &Shares, tenant: Tenant) {
        let account = self.account.insert(Arc::new(Account::new(tenant)));
        let mut tenants = shares.tenants.lock();
        tenants.retain(|tenant| tenant.strong_count() > 0);
        tenants.push(Arc::downgrade(account));
    }

    /// The pool that holds its tenant to its limit.
    pub(crate) fn tenant_pool(&self) -> Option<&Pool> {
        self.account.as_ref()?.pool.as_ref()
    }

    /// The name and the weight of the task for a query called `query`.
    pub(crate) fn task(&self, query: &str) -> (String, u16) {
        let Some(Account { tenant, .. }) = self.account.as_deref() else {
            return (query.to_owned(), self.weight);
        };
        (format!("{}/{query}", tenant.name), self.weight.saturating_mul(tenant.weight))
    }
}

/// One running query's share. Operators find it among the extensions of their session.
#[derive(Debug)]
pub(crate) struct Share {
    shares: Arc<Shares>,
    id: u64,
    pub(super) name: String,
    pub(super) owner: Owner,
    pool: Pool,
    pub(crate) task: Task,
    /// That of the session's own pool.
    limit: u64,
    /// Its `weights` is its own weight, or 0 if it needs no part of the memory.
    pub(super) totals: Totals,
}

impl Shares {
    /// The share of the query that is `task` of `pool`. One that is not `large` lessens no other's.
    pub(crate) fn open(
        self: &Arc<Self>,
        (name, owner): (&str, &Owner),
        (pool, task): (&Pool, &Task),
        limit: u64,
        is_large: bool,
    ) -> Arc<Share> {
        let weight = if is_large { owner.weight.into() } else { 0 };
        let added = match &owner.account {
            None => weight,
            Some(account) if is_large && account.totals.weights.fetch_add(weight, Relaxed) == 0 => {
                account.tenant.weight.into()
            }
            Some(_) => 0,
        };
        self.totals.weights.fetch_add(added, Relaxed);
        let share = Arc::new(Share {
            shares: Arc::clone(self),
            id: self.next.fetch_add(1, Relaxed),
            name: name.to_owned(),
            owner: owner.clone(),
            pool: pool.clone(),
            task: task.clone(),
            limit,
            totals: Totals { weights: weight.into(), ..Totals::default() },
        });
        self.queries.lock().insert(share.id, Arc::downgrade(&share));
        share
    }
}

impl Share {
    /// The most that the query could hold alone.
    pub(crate) fn limit(&self) -> u64 {
        self.levels().map(|(_, size)| size).min().expect("it has levels")
    }

    /// What its operators may hold whatever other queries want.
    pub(crate) fn fair(&self) -> u64 {
        let part = |bytes: u64, weight: u16, totals: &Totals| {
            bytes / totals.weights.load(Relaxed).max(weight.into()) * u64::from(weight)
        };
        let (budget, weight) = (self.pool.layout().execution, self.owner.weight);
        let bytes = match self.owner.account.as_deref() {
            None => part(budget, weight, &self.shares.totals),
            Some(Account { tenant, totals, .. }) => {
                let all = part(budget, tenant.weight, &self.shares.totals);
                part(all.min(tenant.limit.unwrap_or(all)), weight, totals)
            }
        };
        bytes.min(self.limit) / 2
    }

    /// How much of a spill file to read at once. A merge holds that much for each of its runs.
    pub(crate) fn read_bytes(&self) -> u64 {
        (self.limit() / 512).clamp(8 * KIB, 128 * KIB)
    }

    /// What its spilling operators hold.
    pub(crate) fn buffered(&self) -> u64 {
        self.totals.buffered.load(Relaxed)
    }

    pub(crate) fn allows(&self, more: u64) -> bool {
        let fits =
            |(totals, size): (&Totals, u64)| totals.buffered.load(Relaxed) + more <= size / 2;
        self.buffered() + more <= self.fair() || self.levels().all(fits)
    }

    /// Whether the query should give memory back, because others have come to take their shares.
    pub(crate) fn is_in_the_way(&self) -> bool {
        let own = self.buffered();
        let is_crowded = |(totals, size): (&Totals, u64)| {
            let (all, eighth) = (totals.buffered.load(Relaxed), size / 8);
            all > 5 * eighth && all.saturating_sub(own) > eighth
        };
        self.levels().any(is_crowded) && own > self.fair()
    }

    /// Notes that one of its operators has gone from holding `before` to holding `after`.
    pub(crate) fn record(&self, before: u64, after: u64) {
        for totals in self.all_totals() {
            totals.buffered.fetch_add(after.wrapping_sub(before), Relaxed);
        }
    }

    pub(crate) fn record_spill(&self, bytes: u64) {
        self.all_totals().for_each(|totals| _ = totals.spilled.fetch_add(bytes, Relaxed));
        #[cfg(feature = "metrics")]
        {
            // Queries without a name of their own would each make a series.
            let query = self.owner.name.as_deref().unwrap_or_default().to_owned();
            let tenant = self.owner.account.as_ref().map(|it| it.tenant.name.clone());
            let labels = [("tenant", tenant.unwrap_or_default()), ("query", query)];
            metrics::counter!("ebbpool_query_spilled_bytes_total", &labels).increment(bytes);
        }
    }

    fn all_totals(&self) -> impl Iterator<Item = &Totals> {
        let tenant = self.owner.account.iter().map(|account| &account.totals);
        [&self.totals, &self.shares.totals].into_iter().chain(tenant)
    }

    /// The totals of the query, the budget and the tenant, each with the memory that it has.
    fn levels(&self) -> impl Iterator<Item = (&Totals, u64)> {
        let tenant = self.owner.account.as_ref().and_then(|account| account.tenant.limit);
        let sizes = [self.limit, self.pool.layout().execution].into_iter();
        self.all_totals().zip(sizes.chain(iter::once(tenant.unwrap_or(u64::MAX))))
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.shares.queries.lock().remove(&self.id);
        let weight = *self.totals.weights.get_mut();
        let removed = match &self.owner.account {
            None => weight,
            Some(it) if weight > 0 && it.totals.weights.fetch_sub(weight, Relaxed) == weight => {
                it.tenant.weight.into()
            }
            Some(_) => 0,
        };
        self.shares.totals.weights.fetch_sub(removed, Relaxed);
    }
}
