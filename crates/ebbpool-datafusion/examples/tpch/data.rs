//! The tables, generated once into Parquet files.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use datafusion::arrow::record_batch::RecordBatchReader;
use datafusion::parquet::arrow::ArrowWriter;
use datafusion::parquet::basic::Compression;
use datafusion::parquet::file::properties::WriterProperties;
use tpchgen::generators::*;
use tpchgen_arrow::*;

const ROW_GROUP_ROWS: usize = 128 * 1024;

type Generate = fn(f64) -> Box<dyn RecordBatchReader>;

pub(crate) const TABLES: [(&str, Generate); 8] = [
    ("customer", |scale| Box::new(CustomerArrow::new(CustomerGenerator::new(scale, 1, 1)))),
    ("lineitem", |scale| Box::new(LineItemArrow::new(LineItemGenerator::new(scale, 1, 1)))),
    ("nation", |scale| Box::new(NationArrow::new(NationGenerator::new(scale, 1, 1)))),
    ("orders", |scale| Box::new(OrderArrow::new(OrderGenerator::new(scale, 1, 1)))),
    ("part", |scale| Box::new(PartArrow::new(PartGenerator::new(scale, 1, 1)))),
    ("partsupp", |scale| Box::new(PartSuppArrow::new(PartSuppGenerator::new(scale, 1, 1)))),
    ("region", |scale| Box::new(RegionArrow::new(RegionGenerator::new(scale, 1, 1)))),
    ("supplier", |scale| Box::new(SupplierArrow::new(SupplierGenerator::new(scale, 1, 1)))),
];

pub(crate) fn is_complete(folder: &Path) -> bool {
    TABLES.iter().all(|(table, _)| path(folder, table).exists())
}

/// Writes the tables that `folder` does not hold yet.
pub(crate) fn generate(folder: &Path, scale: f64) -> Result<()> {
    fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    for (table, rows) in TABLES {
        let path = path(folder, table);
        if !path.exists() {
            eprintln!("generating {}", path.display());
            let file = tempfile::NamedTempFile::new_in(folder)?;
            write(file.as_file(), rows(scale))?;
            file.persist(path)?;
        }
    }
    Ok(())
}

fn path(folder: &Path, table: &str) -> PathBuf {
    folder.join(format!("{table}.parquet"))
}

fn write(file: &File, rows: Box<dyn RecordBatchReader>) -> Result<()> {
    let properties = WriterProperties::builder()
        .set_compression(Compression::SNAPPY)
        .set_max_row_group_row_count(Some(ROW_GROUP_ROWS))
        .build();
    let mut writer = ArrowWriter::try_new(file, rows.schema(), Some(properties))?;
    for batch in rows {
        writer.write(&batch?)?;
    }
    writer.close()?;
    Ok(())
}
