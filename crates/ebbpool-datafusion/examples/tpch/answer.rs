//! Checking a query's rows without keeping millions of them.

use anyhow::{Result, bail, ensure};
use datafusion::arrow::record_batch::RecordBatch;
use datafusion::arrow::util::display::array_value_to_string;
use datafusion::common::hash_utils::{RandomState, create_hashes};

use crate::queries::Query;

/// The rows that a query returned.
#[derive(Debug, Default)]
pub(crate) struct Answer {
    rows: usize,
    digest: u64,
    /// The rows themselves, for the 22 queries, whose answers are small.
    cells: Vec<Vec<String>>,
}

impl Answer {
    pub(crate) fn is_empty(&self) -> bool {
        self.rows == 0
    }

    pub(crate) fn push(&mut self, query: Query, batch: RecordBatch) -> Result<()> {
        self.rows += batch.num_rows();
        if let Query::Tpch(_) = query {
            for row in 0..batch.num_rows() {
                let cells = batch.columns().iter().map(|cells| array_value_to_string(cells, row));
                self.cells.push(cells.collect::<Result<_, _>>()?);
            }
            return Ok(());
        }
        let mut hashes = vec![0; batch.num_rows()];
        create_hashes(batch.columns(), &RandomState::default(), &mut hashes)?;
        // With a factor of 1 the digest ignores the order of rows.
        let factor = if query == Query::Sort { 0x9e37_79b9_7f4a_7c15 } else { 1 };
        for hash in hashes {
            self.digest = self.digest.wrapping_mul(factor).wrapping_add(hash);
        }
        Ok(())
    }

    pub(crate) fn check_against_run(&self, expected: &Self) -> Result<()> {
        ensure!(self.rows == expected.rows, "{} rows instead of {}", self.rows, expected.rows);
        ensure!(self.digest == expected.digest, "the rows differ from those of an unbounded run");
        compare(&self.cells, &expected.cells)
    }

    pub(crate) fn check_against_table(&self, table: &str) -> Result<()> {
        let lines = table.lines().filter(|line| !line.trim().is_empty()).skip(1);
        let expected: Vec<_> = lines.map(|row| row.split('|').map(Into::into).collect()).collect();
        ensure!(self.rows == expected.len(), "{} rows instead of {}", self.rows, expected.len());
        compare(&self.cells, &expected)
    }

    pub(crate) fn to_json(&self) -> Result<Vec<u8>> {
        Ok(serde_json::to_vec(&(self.rows, self.digest, &self.cells))?)
    }

    pub(crate) fn from_json(json: &[u8]) -> Result<Self> {
        let (rows, digest, cells) = serde_json::from_slice(json)?;
        Ok(Self { rows, digest, cells })
    }
}

fn compare(actual: &[Vec<String>], expected: &[Vec<String>]) -> Result<()> {
    for (actual, expected) in actual.iter().zip(expected) {
        if actual.len() != expected.len() || !actual.iter().zip(expected).all(|(a, b)| same(a, b)) {
            bail!("got {actual:?} instead of {expected:?}");
        }
    }
    Ok(())
}

/// The published answers are padded, and rounded to cents.
fn same(a: &str, b: &str) -> bool {
    match (a.trim().parse::<f64>(), b.trim().parse::<f64>()) {
        (Ok(a), Ok(b)) => (a - b).abs() < 0.01,
        _ => a.trim() == b.trim(),
    }
}
