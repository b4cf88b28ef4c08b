use std::sync::Arc;

use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion::execution::disk_manager::{DiskManager, DiskManagerMode};
use datafusion::execution::memory_pool::MemoryPool;
use datafusion::execution::runtime_env::RuntimeEnv;

/// `TaskContext` is not `Clone`.
pub(crate) fn copy(context: &TaskContext) -> TaskContext {
    TaskContext::new(
        context.task_id(),
        context.session_id(),
        context.session_config().clone(),
        context.scalar_functions().clone(),
        context.higher_order_functions().clone(),
        context.aggregate_functions().clone(),
        context.window_functions().clone(),
        context.runtime_env(),
    )
}

pub(crate) fn with_pool(
    context: &TaskContext,
    memory_pool: Arc<dyn MemoryPool>,
) -> Arc<TaskContext> {
    let runtime = RuntimeEnv { memory_pool, ..RuntimeEnv::clone(&context.runtime_env()) };
    Arc::new(copy(context).with_runtime(Arc::new(runtime)))
}

pub(crate) fn without_disk(context: &TaskContext) -> Result<Arc<TaskContext>> {
    let disk_manager =
        Arc::new(DiskManager::builder().with_mode(DiskManagerMode::Disabled).build()?);
    let runtime = RuntimeEnv { disk_manager, ..RuntimeEnv::clone(&context.runtime_env()) };
    Ok(Arc::new(copy(context).with_runtime(Arc::new(runtime))))
}
