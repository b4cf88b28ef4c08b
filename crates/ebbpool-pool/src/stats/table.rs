//! A [`Snapshot`] as text.

use std::fmt;

use super::{Activity, ByteSize, Evictions, Snapshot};

const HEADINGS: [&str; 8] =
    ["", "held", "peak", "waits", "refusals", "spills", "spilled", "evicted"];

type Row = [String; HEADINGS.len()];

impl fmt::Display for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [budget, free] = [self.usage.budget, self.usage.free].map(ByteSize);
        write!(f, "{} pool: {budget} budget, {free} free", self.name.escape_debug())?;
        if self.usage.debt > 0 {
            write!(f, ", {} of debt", ByteSize(self.usage.debt))?;
        }
        write!(f, "; {}", self.policy)?;
        if let Some(process) = self.process {
            let [limit, used, unreported] =
                [process.limit, process.used, process.unreported].map(ByteSize);
            write!(f, "\nprocess: {limit} limit, {used} used, {unreported} unreported")?;
        }

        let rows = self.rows();
        let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
        let widths: [usize; HEADINGS.len()] = std::array::from_fn(|i| width(i).unwrap_or(0));
        for [name, figures @ ..] in &rows {
            let mut line = format!("{name}{}", " ".repeat(widths[0] - name.chars().count()));
            line.extend(figures.iter().zip(&widths[1..]).map(|(cell, w)| format!("  {cell:>w$}")));
            write!(f, "\n{}", line.trim_end())?;
        }
        Ok(())
    }
}

impl Snapshot {
    fn rows(&self) -> Vec<Row> {
        let mut rows = vec![HEADINGS.map(String::from)];
        rows.push(work(
            "execution".into(),
            self.usage.execution,
            self.peak_execution,
            self.activity,
        ));
        for task in &self.tasks {
            let waiting = if task.waiting > 0 { " (waiting)" } else { "" };
            let name = format!("  {}{waiting}", task.name.escape_debug());
            rows.push(work(name, task.bytes, task.peak, task.activity));
            for consumer in &task.consumers {
                let name = format!("    {}", consumer.name.escape_debug());
                rows.push(work(name, consumer.bytes, consumer.peak, consumer.activity));
            }
            if task.unreported > 0 {
                let mut row = Row::default();
                (row[0], row[1]) = ("    (unreported)".into(), size(task.unreported));
                rows.push(row);
            }
        }
        rows.push(storage("storage".into(), self.usage.storage, self.peak_storage, self.evictions));
        for cache in &self.caches {
            let name = format!("  {}", cache.name.escape_debug());
            rows.push(storage(name, cache.bytes, cache.peak, cache.evictions));
        }
        rows
    }
}

fn work(name: String, held: u64, peak: u64, activity: Activity) -> Row {
    let [held, peak, spilled] = [held, peak, activity.spilled].map(size);
    let [waits, refusals, spills] =
        [activity.waits, activity.refusals, activity.spills].map(|count| count.to_string());
    [name, held, peak, waits, refusals, spills, spilled, String::new()]
}

fn storage(name: String, held: u64, peak: u64, evictions: Evictions) -> Row {
    let [held, peak, evicted] = [held, peak, evictions.bytes].map(size);
    let blank = String::new;
    [name, held, peak, blank(), blank(), blank(), blank(), evicted]
}

fn size(bytes: u64) -> String {
    ByteSize(bytes).to_string()
}
