//! A plan for people to read.

use ebbpool::plan::{Figure, PoolPlan};
use ebbpool::stats::ByteSize;
use ebbpool::{Plan, Terms};

use crate::table;

pub(super) fn render(plan: &Plan) -> String {
    let mut rows = vec![
        row("system", &plan.system),
        row("  reserved", &plan.reserved),
        row("  user", &plan.user),
    ];
    rows.extend(pool_rows("  ", "heap", &plan.heap));
    rows.extend(pool_rows("", "off-heap", &plan.off_heap));

    let policy = if plan.heap.layout().shared {
        "Unified policy: execution and storage each borrow what the other leaves idle.\n"
    } else {
        "Static policy (legacy mode): execution and storage never borrow from each other.\n"
    };
    let mut parts =
        vec![policy.to_owned(), table::render(["", "size", "bytes", "from"], rows, 1..3)];
    for (name, pool) in [("heap", &plan.heap), ("off-heap", &plan.off_heap)] {
        if pool.budget.bytes > 0 {
            parts.push(share_table(name, pool));
        }
    }
    if let Some(Figure { bytes, source, .. }) = &plan.process_limit {
        parts.push(format!(
            "The process is held to {}, {source}. Unreported memory may lower the budgets.\n",
            ByteSize(*bytes)
        ));
    }
    parts.push("A task waits until it can have the lower figure, and stops at the upper.\n".into());
    parts.join("\n")
}

fn pool_rows(indent: &str, name: &str, pool: &PoolPlan) -> Vec<[String; 4]> {
    let mut rows = vec![row(&format!("{indent}{name} budget"), &pool.budget)];
    if pool.budget.bytes > 0 {
        rows.push(row(&format!("{indent}  execution"), &pool.execution));
        rows.push(row(&format!("{indent}  storage (protected)"), &pool.protected));
        rows.extend(pool.unroll.iter().map(|unroll| row(&format!("{indent}    unroll"), unroll)));
    }
    rows
}

fn row(name: &str, Figure { bytes, source, .. }: &Figure) -> [String; 4] {
    [name.to_owned(), ByteSize(*bytes).to_string(), bytes.to_string(), source.clone()]
}

fn share_table(name: &str, pool: &PoolPlan) -> String {
    let range = |terms: Terms| format!("{} to {}", ByteSize(terms.floor), ByteSize(terms.cap));
    let rows = super::shares(pool)
        .map(|share| [share.tasks.to_string(), range(share.cache_empty), range(share.cache_full)]);
    table::render([&*format!("{name} tasks"), "each, cache empty", "each, cache full"], rows, ..)
}
