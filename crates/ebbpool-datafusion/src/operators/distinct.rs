//! Aggregates with `distinct` as two `group by`s, which can spill where their sets cannot.
//!
//! DataFusion does this only for one `distinct` beside a few other functions. Here the inner
//! aggregation has a grouping set for each, so the input is still read once:
//!
//! ```sql
//! select g, count(distinct a), sum(distinct b), avg(c) from t group by g
//!
//! select g, count(a) filter (where set = 1), sum(b) filter (where set = 2),
//!        first_value(v) filter (where set = 3)
//! from (select g, a, b, avg(c) as v from t group by grouping sets ((g, a), (g, b), (g)))
//! group by g
//! ```

use std::collections::BTreeSet;

use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::functions_aggregate::first_last::first_value_udaf;
use datafusion::logical_expr::expr::{AggregateFunction, AggregateFunctionParams};
use datafusion::logical_expr::{
    Aggregate, Expr, ExprSchemable, GroupingSet, LogicalPlan, LogicalPlanBuilder, ident, lit, when,
};

use crate::shape::has_float;
use crate::version::is_volatile;

/// The id of a grouping set has a bit for each key.
const MOST_KEYS: usize = 63;

/// A grouping set, as the places of its keys.
type Set = BTreeSet<usize>;

pub(crate) fn split_distinct(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    plan.transform_up_with_subqueries(|node| {
        let LogicalPlan::Aggregate(aggregate) = &node else { return Ok(Transformed::no(node)) };
        let split = functions(aggregate)?.map(|functions| split(aggregate, functions));
        Ok(split.transpose()?.map_or(Transformed::no(node), Transformed::yes))
    })
}

/// The functions of `aggregate`, if it has a `distinct` and can be split.
fn functions(aggregate: &Aggregate) -> Result<Option<Vec<AggregateFunction>>> {
    let mut keys = aggregate.group_expr.len();
    for expression in aggregate.group_expr.iter().chain(&aggregate.aggr_expr) {
        if expression.exists(|it| Ok(is_volatile(it) || matches!(it, Expr::GroupingSet(_))))? {
            return Ok(None);
        }
    }
    let mut functions = Vec::new();
    for expression in &aggregate.aggr_expr {
        let Expr::AggregateFunction(function) = expression.clone().unalias_nested().data else {
            return Ok(None);
        };
        let call = &function.params;
        // DataFusion gets an `order by` within grouping sets wrong.
        if !call.order_by.iter().all(|key| call.distinct && call.args.contains(&key.expr)) {
            return Ok(None);
        }
        // DataFusion's sets tell -0.0 from 0.0, and its groups do not.
        for argument in call.args.iter().filter(|_| call.distinct) {
            if has_float(&argument.get_type(aggregate.input.schema())?) {
                return Ok(None);
            }
        }
        keys += call.args.len() + 1;
        functions.push(function);
    }
    let has_set = |call: &AggregateFunctionParams| {
        call.distinct && call.args.iter().any(|it| !matches!(it, Expr::Literal(..)))
    };
    let can_split = keys <= MOST_KEYS && functions.iter().any(|it| has_set(&it.params));
    Ok(can_split.then_some(functions))
}

/// The inner aggregation.
struct Inner {
    keys: Vec<Expr>,
    /// The query's own keys, which are in every set.
    groups: Set,
    values: Vec<Expr>,
}

impl Inner {
    fn key(place: usize) -> Expr {
        ident(format!("__key_{place}"))
    }

    /// Takes on the inner half of `function`. Returns the outer half, and the set that it reads.
    fn add(&mut self, mut function: AggregateFunction) -> (AggregateFunction, Set) {
        let mut set = self.groups.clone();
        if !std::mem::take(&mut function.params.distinct) {
            let name = format!("__value_{}", self.values.len());
            self.values.push(Expr::AggregateFunction(function).alias(&name));
            let args = vec![ident(name)];
            return (
                AggregateFunction::new_udf(first_value_udaf(), args, false, None, vec![], None),
                set,
            );
        }
        let call = &mut function.params;
        let order = call.order_by.iter_mut().map(|key| &mut key.expr);
        for expression in call.args.iter_mut().chain(order).chain(call.filter.as_deref_mut()) {
            if !matches!(expression, Expr::Literal(..)) {
                let place = self.keys.iter().position(|key| key == expression);
                let place = place.unwrap_or(self.keys.len());
                self.keys.extend((place == self.keys.len()).then(|| expression.clone()));
                set.insert(place);
                *expression = Self::key(place);
            }
        }
        (function, set)
    }

    /// Whether a row belongs to `set`. Its id has a bit for each key that it lacks, the first highest.
    fn is_in(&self, set: &Set) -> Result<Expr> {
        let id = (0..self.keys.len()).fold(0, |id, key| id << 1 | u64::from(!set.contains(&key)));
        let id = ScalarValue::from(id).cast_to(&Aggregate::grouping_id_type(self.keys.len(), 0))?;
        Ok(ident(Aggregate::INTERNAL_GROUPING_ID).eq(lit(id)))
    }
}

fn split(aggregate: &Aggregate, functions: Vec<AggregateFunction>) -> Result<LogicalPlan> {
    let groups = aggregate.group_expr.len();
    let keys = aggregate.group_expr.iter().map(|key| key.clone().unalias()).collect();
    let mut inner = Inner { keys, groups: (0..groups).collect(), values: Vec::new() };
    let halves: Vec<_> = functions.iter().map(|function| inner.add(function.clone())).collect();
    let sets: BTreeSet<_> = halves.iter().map(|(_, set)| set).collect();
    let sets = sets.into_iter().map(|set| set.iter().copied().map(Inner::key).collect()).collect();

    let mut results: Vec<_> = (0..groups).map(Inner::key).collect();
    let mut outer = Vec::new();
    for ((mut half, set), function) in halves.into_iter().zip(functions) {
        let filter =
            half.params.filter.take().into_iter().fold(inner.is_in(&set)?, |a, b| a.and(*b));
        half.params.filter = Some(Box::new(filter));
        let (name, field) =
            (format!("__result_{}", outer.len()), aggregate.schema.field(results.len()));
        outer.push(Expr::AggregateFunction(half).alias(&name));
        // A count is never null, and the plan above may know that.
        results.push(match field.is_nullable() || function.params.distinct {
            true => ident(name),
            false => when(ident(&name).is_not_null(), ident(&name))
                .otherwise(lit(function.func.default_value(field.data_type())?))?,
        });
    }
    let named = results.into_iter().zip(aggregate.schema.iter());
    let named = named.map(|(it, (table, field))| it.alias_qualified(table.cloned(), field.name()));

    let keys = inner
        .keys
        .into_iter()
        .enumerate()
        .map(|(place, it)| it.alias(Inner::key(place).to_string()));
    let read = inner.values.iter().flat_map(Expr::column_refs).cloned().collect::<BTreeSet<_>>();
    LogicalPlanBuilder::new_from_arc(aggregate.input.clone())
        .project(keys.chain(read.into_iter().map(Expr::Column)))?
        .aggregate([Expr::GroupingSet(GroupingSet::GroupingSets(sets))], inner.values)?
        .aggregate((0..groups).map(Inner::key), outer)?
        .project(named)?
        .build()
}
