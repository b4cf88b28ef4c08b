//! Running a budget's queries for several users.

use crate::budget::Budget;
use crate::sharing::{Snapshot, Tenant};

impl Budget {
    /// The same budget, in which every session and query belongs to `tenant`.
    ///
    /// Each call adds a tenant, so keep the result. Its clones are the same tenant.
    ///
    /// ```
    /// use ebbpool_datafusion::{Budget, Tenant};
    ///
    /// let budget = Budget::new(1 << 30)?;
    /// let sales = budget.for_tenant(Tenant::new("sales").weight(3).limit(512 << 20));
    /// let reports = sales.with_name("report").with_weight(2).session()?;
    /// assert_eq!(budget.snapshot().to_string(), "tenant \"sales\": weight 3, holds 0 B of 512.0 MiB, has spilled 0 B\n");
    /// # Ok::<(), ebbpool_datafusion::datafusion::error::DataFusionError>(())
    /// ```
    #[must_use]
    pub fn for_tenant(&self, tenant: Tenant) -> Self {
        let mut budget = self.clone();
        budget.owner.join(&self.shares, tenant);
        budget
    }

    /// The same budget and tenant, whose queries are called `name` in errors, snapshots and metrics.
    #[must_use]
    pub fn with_name(&self, name: impl AsRef<str>) -> Self {
        let mut budget = self.clone();
        budget.owner.name = Some(name.as_ref().into());
        budget
    }

    /// The same budget and tenant, whose queries each count as `weight` queries. The least is 1.
    #[must_use]
    pub fn with_weight(&self, weight: u16) -> Self {
        let mut budget = self.clone();
        budget.owner.weight = weight.max(1);
        budget
    }

    /// All tenants and running queries, with what they hold and have spilled. The
    /// [manager](Self::manager)'s snapshot has their operators and the caches.
    pub fn snapshot(&self) -> Snapshot {
        self.shares.snapshot()
    }
}
