//! Running a logical plan in a budget: planning, attempts and the stream of its rows.

mod attempts;
mod history;
mod planner;
mod recovery;
mod run;

pub(crate) use self::planner::BudgetPlanner;
pub use self::run::QueryStream;
