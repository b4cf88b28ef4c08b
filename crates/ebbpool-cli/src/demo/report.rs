//! What the demo measured, as text.

use std::ops::{Add, Range, Sub};
use std::time::Duration;

use ebbpool::stats::ByteSize;

use crate::table;

const CHART_COLUMNS: u32 = 72;
const CHART_ROWS: u64 = 12;

/// The figures of one run.
pub(super) struct Report {
    pub(super) title: String,
    /// That of the process, if it has one.
    pub(super) limit: Option<u64>,
    /// In order of time; there is at least one.
    pub(super) samples: Vec<Sample>,
    pub(super) phases: Vec<Phase>,
}

#[derive(Clone, Copy)]
pub(super) struct Sample {
    pub(super) time: Duration,
    pub(super) budget: u64,
    pub(super) protected: u64,
    pub(super) execution: u64,
    pub(super) storage: u64,
    /// This is measured only in a process with a limit.
    pub(super) unreported: u64,
    /// The whole process's resident memory, or 0 where the system does not tell.
    pub(super) resident: u64,
}

pub(super) struct Phase {
    pub(super) name: &'static str,
    pub(super) time: Range<Duration>,
    pub(super) counts: Counts,
}

/// Counters that only rise.
#[derive(Clone, Copy, Default)]
pub(super) struct Counts {
    pub(super) hits: u64,
    pub(super) misses: u64,
    pub(super) evicted_bytes: u64,
    pub(super) spilled_bytes: u64,
    pub(super) waits: u64,
}

impl Counts {
    pub(super) fn since(self, earlier: Self) -> Self {
        self.combine(earlier, u64::sub)
    }

    fn combine(self, other: Self, op: fn(u64, u64) -> u64) -> Self {
        Self {
            hits: op(self.hits, other.hits),
            misses: op(self.misses, other.misses),
            evicted_bytes: op(self.evicted_bytes, other.evicted_bytes),
            spilled_bytes: op(self.spilled_bytes, other.spilled_bytes),
            waits: op(self.waits, other.waits),
        }
    }
}

impl Report {
    pub(super) fn duration(&self) -> Duration {
        self.phases.last().map_or(Duration::ZERO, |phase| phase.time.end)
    }

    /// The size that the run was given.
    pub(super) fn size(&self) -> u64 {
        self.limit.unwrap_or(self.samples[0].budget)
    }

    /// The latest sample at each of `count` evenly spaced moments.
    pub(super) fn resample(&self, count: u32) -> impl Iterator<Item = Sample> {
        (1..=count).map(move |step| {
            let time = self.duration() * step / count;
            let taken = self.samples.partition_point(|sample| sample.time <= time);
            Sample { time, ..self.samples[taken.saturating_sub(1)] }
        })
    }

    pub(super) fn render(&self) -> String {
        format!("{}\n\n{}\n{}", self.title, self.chart(), self.table())
    }

    fn chart(&self) -> String {
        let columns: Vec<_> = self.resample(CHART_COLUMNS).collect();
        let mut chart = String::new();
        for row in (0..CHART_ROWS).rev() {
            let level = self.size() as f64 * (row as f64 + 0.5) / CHART_ROWS as f64;
            let cell = |&Sample { unreported, storage, execution, .. }: &Sample| match () {
                () if unreported as f64 >= level => '▒',
                () if (unreported + storage) as f64 >= level => '░',
                () if (unreported + storage + execution) as f64 >= level => '█',
                () => ' ',
            };
            let label = if row + 1 == CHART_ROWS {
                ByteSize(self.size()).to_string()
            } else {
                String::new()
            };
            let line = format!("{label:>10} │{}", String::from_iter(columns.iter().map(cell)));
            chart = chart + line.trim_end() + "\n";
        }

        let (mut axis, mut names) = (String::new(), String::new());
        let mut rest = &columns[..];
        for phase in &self.phases {
            let width = rest.partition_point(|sample| sample.time <= phase.time.end);
            rest = &rest[width..];
            axis += &format!("{:─<width$.width$}", "┬");
            // A name that is wider than its phase pushes the next one along.
            let end = columns.len() - rest.len();
            names = format!("{:<end$}", format!("{names}{} ", phase.name));
        }
        let (zero, blank) = (0, "");
        let unreported = self.limit.map_or("", |_| "   ▒ unreported   (the top is the limit)");
        let legend = format!("█ execution   ░ storage{unreported}");
        format!("{chart}{zero:>10} └{axis}\n{blank:12}{}\n{blank:12}{legend}\n", names.trim_end())
    }

    fn table(&self) -> String {
        let sum = |sum: Counts, phase: &Phase| sum.combine(phase.counts, u64::add);
        let counts = self.phases.iter().fold(Counts::default(), sum);
        let total = Phase { name: "total", time: Duration::ZERO..self.duration(), counts };
        let header = ["phase", "time", "hit ratio", "evicted", "spilled", "waits", "peak RSS"];
        table::render(header, self.phases.iter().chain([&total]).map(|phase| self.row(phase)), 1..)
    }

    fn row(&self, Phase { name, time, counts }: &Phase) -> [String; 7] {
        let during =
            self.samples.iter().filter(|sample| (time.start..=time.end).contains(&sample.time));
        let peak = during.map(|sample| sample.resident).max().filter(|&bytes| bytes > 0);
        let hit_ratio = match counts.hits + counts.misses {
            0 => "-".to_owned(),
            reads => format!("{:.1}%", 100.0 * counts.hits as f64 / reads as f64),
        };
        [
            name.to_string(),
            format!("{:.2} s", (time.end - time.start).as_secs_f64()),
            hit_ratio,
            ByteSize(counts.evicted_bytes).to_string(),
            ByteSize(counts.spilled_bytes).to_string(),
            counts.waits.to_string(),
            peak.map_or("-".to_owned(), |bytes| ByteSize(bytes).to_string()),
        ]
    }
}
