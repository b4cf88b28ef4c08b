//! A plan for programs to read.

use ebbpool::plan::{Figure, PoolPlan};
use ebbpool::{Plan, Terms};
use serde_json::{Value, json};

pub(super) fn render(plan: &Plan) -> String {
    let mut root =
        figures([("system", &plan.system), ("reserved", &plan.reserved), ("user", &plan.user)]);
    root["policy"] = json!(if plan.heap.layout().shared { "unified" } else { "static" });
    root["heap"] = pool(&plan.heap);
    root["off_heap"] = pool(&plan.off_heap);
    root["process_limit"] = json!(plan.process_limit.as_ref().map(|limit| limit.bytes));
    root["warnings"] = json!(plan.warnings);
    format!("{root:#}\n")
}

fn pool(pool: &PoolPlan) -> Value {
    let regions =
        [("budget", &pool.budget), ("execution", &pool.execution), ("protected", &pool.protected)];
    let unroll = pool.unroll.iter().map(|figure| ("unroll", figure));
    let mut object = figures(regions.into_iter().chain(unroll));

    let range = |terms: Terms| json!({ "floor": terms.floor, "cap": terms.cap });
    object["shares"] = Value::from_iter(super::shares(pool).map(|share| {
        json!({
            "tasks": share.tasks,
            "cache_empty": range(share.cache_empty),
            "cache_full": range(share.cache_full),
        })
    }));
    object
}

/// An object with the bytes of each figure, and beside them an object of their sources.
fn figures<'a>(figures: impl IntoIterator<Item = (&'a str, &'a Figure)>) -> Value {
    let mut object = json!({});
    for (name, figure) in figures {
        object[name] = json!(figure.bytes);
        object["sources"][name] = json!(figure.source);
    }
    object
}
