use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::datasource::physical_plan::parquet::CachedParquetFileReaderFactory;
use datafusion::datasource::physical_plan::{FileScanConfigBuilder, ParquetSource};
use datafusion::datasource::source::DataSourceExec;
use datafusion::error::Result;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::physical_plan::ExecutionPlan;

/// Makes a plan's Parquet scans use the stores and the metadata cache of `runtime`.
///
/// Such a scan takes them from the runtime that it is decoded in. In push mode that is a new one
/// for each launch, whose caches no later task would see.
pub(crate) fn bind(
    plan: Arc<dyn ExecutionPlan>,
    runtime: &RuntimeEnv,
) -> Result<Arc<dyn ExecutionPlan>> {
    plan.transform_up(|operator| {
        let scan = operator.downcast_ref::<DataSourceExec>();
        let parquet = scan.and_then(DataSourceExec::downcast_to_file_source::<ParquetSource>);
        let Some((scan, (files, source))) = scan.zip(parquet) else {
            return Ok(Transformed::no(operator));
        };
        let readers = CachedParquetFileReaderFactory::new(
            runtime.object_store(&files.object_store_url)?,
            runtime.cache_manager.get_file_metadata_cache(),
        );
        let source = source.clone().with_parquet_file_reader_factory(Arc::new(readers));
        let files = FileScanConfigBuilder::from(files.clone()).with_source(Arc::new(source));
        Ok(Transformed::yes(Arc::new(scan.clone().with_data_source(Arc::new(files.build()))) as _))
    })
    .data()
}
