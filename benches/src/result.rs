//! What a row measured, and how it is shown.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// One contender's result.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Figure {
    /// The contender.
    pub name: String,
    /// Its cost, in the row's unit.
    pub value: f64,
}

/// A finished row.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Outcome {
    /// What was measured.
    pub work: String,
    /// The unit of the figures.
    pub unit: String,
    /// Ours, and then the others.
    pub figures: Vec<Figure>,
    /// Whether `cargo ratios` shows it.
    pub is_headline: bool,
}

impl Outcome {
    /// The other contender that costs least, and its cost as a multiple of ours.
    pub fn ratio(&self) -> Option<(&str, f64)> {
        let (ours, others) = self.figures.split_first()?;
        let best = others.iter().min_by(|a, b| a.value.total_cmp(&b.value))?;
        Some((&best.name, best.value / ours.value))
    }

    fn line(&self) -> String {
        let mut figures = self.figures.iter().map(|Figure { name, value }| {
            let (value, unit) = match (*value, &*self.unit) {
                (ns @ 1e6.., "ns") => (ns / 1e6, "ms"),
                (ns @ 1e3.., "ns") => (ns / 1e3, "µs"),
                other => other,
            };
            let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
            format!("{name}: {value:.decimals$} {unit}")
        });
        let ours = figures.next().unwrap_or_default();
        let others = figures.collect::<Vec<_>>().join("; ");
        let ratio = self.ratio().map(|(_, ratio)| ratio);
        let ratio = ratio.filter(|ratio| ratio.is_finite());
        let ratio = ratio.map_or(String::new(), |ratio| format!("{ratio:.2}x"));
        format!("| {} | {ours} | {others} | {ratio} |\n", self.work)
    }
}

/// The rows as a Markdown table.
pub fn markdown(outcomes: &[Outcome]) -> String {
    let head = "| Work | Ours | Beside | Ratio |\n| --- | --- | --- | --: |\n";
    std::iter::once(head.to_owned()).chain(outcomes.iter().map(Outcome::line)).collect()
}

/// Where each benchmark leaves its rows.
pub fn results_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../target/ratios")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_is_judged_against_its_best_peer() {
        let figures = [("ours", 800.0), ("slow", 2e6), ("quick", 1200.0)]
            .map(|(name, value)| Figure { name: name.into(), value });
        let (work, unit) = ("pair".into(), "ns".into());
        let outcome = Outcome { work, unit, figures: figures.into(), is_headline: true };
        assert_eq!(
            outcome.line(),
            "| pair | ours: 800 ns | slow: 2.00 ms; quick: 1.20 µs | 1.50x |\n"
        );
    }
}
