//! Running the contenders of each row.

use std::time::{Duration, Instant};

use criterion::{Criterion, SamplingMode};

use crate::{Figure, Outcome, markdown, results_folder};

/// How many turns each contender has. Its figure is the median.
const ROUNDS: usize = 7;
/// The least time that a turn takes.
const TURN: Duration = Duration::from_millis(40);

/// The rows of one benchmark.
#[must_use = "call `finish` to print the table"]
pub struct Table {
    topic: &'static str,
    criterion: Criterion,
    outcomes: Vec<Outcome>,
}

impl Table {
    /// Starts on a table, with criterion's options from the command line.
    pub fn new(topic: &'static str) -> Self {
        let criterion = Criterion::default()
            .sample_size(10)
            .nresamples(2000)
            .warm_up_time(Duration::from_millis(50))
            .measurement_time(Duration::from_millis(200))
            .configure_from_args();
        Self { topic, criterion, outcomes: Vec::new() }
    }

    /// Starts on a row.
    pub fn row<'a>(&'a mut self, work: impl Into<String>) -> Row<'a> {
        Row { table: self, work: work.into(), contenders: Vec::new(), goal: None }
    }

    /// Prints the table, and saves it for `cargo ratios`.
    ///
    /// # Panics
    ///
    /// If the results cannot be written to the build folder.
    pub fn finish(self) {
        println!("\n{}", markdown(&self.outcomes));
        let folder = results_folder();
        let json = serde_json::to_string(&self.outcomes).expect("outcomes are plain data");
        std::fs::create_dir_all(&folder)
            .and_then(|()| std::fs::write(folder.join(format!("{}.json", self.topic)), json))
            .expect("the build folder is writable");
    }
}

impl std::fmt::Debug for Table {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Table").field(&self.topic).finish()
    }
}

struct Contender<'a> {
    name: String,
    run: Box<dyn FnMut(u64) -> Duration + 'a>,
}

impl Contender<'_> {
    /// How many operations fill a turn, or as many as its set-up leaves time for.
    fn calibrate(&mut self) -> u64 {
        let mut ops = 1;
        loop {
            let start = Instant::now();
            if (self.run)(ops) >= TURN || (ops > 1 && start.elapsed() >= 10 * TURN) {
                return ops;
            }
            ops *= 2;
        }
    }
}

/// One piece of work. The first contender is ours, and is set against the best of the rest.
#[must_use = "call `time` or `figures` to fill the row in"]
pub struct Row<'a> {
    table: &'a mut Table,
    work: String,
    contenders: Vec<Contender<'a>>,
    goal: Option<(f64, f64)>,
}

impl<'a> Row<'a> {
    /// Adds a closure that performs a number of operations and returns their time.
    ///
    /// It is called many times, or never if the row is filtered out, so keep costly set-up
    /// outside it in a `LazyCell`.
    pub fn contender(
        mut self,
        name: impl Into<String>,
        run: impl FnMut(u64) -> Duration + 'a,
    ) -> Self {
        self.contenders.push(Contender { name: name.into(), run: Box::new(run) });
        self
    }

    /// The ratio that the row must reach, and the one that it aims for.
    pub fn goal(self, must: f64, aim: f64) -> Self {
        Self { goal: Some((must, aim)), ..self }
    }

    /// Times the contenders, in nanoseconds an operation.
    pub fn time(mut self) {
        let mut group = self.table.criterion.benchmark_group(&self.work);
        group.sampling_mode(SamplingMode::Flat);
        let mut left_out = false;
        for Contender { name, run } in &mut self.contenders {
            let mut ran = false;
            group.bench_function(&*name, |bencher| {
                // Lazy set-up must not count towards the warm-up, which sizes the samples.
                if !std::mem::replace(&mut ran, true) {
                    run(1);
                }
                bencher.iter_custom(&mut *run);
            });
            left_out |= !ran;
        }
        group.finish();

        let mut contenders = std::mem::take(&mut self.contenders);
        if left_out {
            return;
        }
        let turns: Vec<_> = contenders.iter_mut().map(Contender::calibrate).collect();
        let mut times = vec![Vec::new(); contenders.len()];
        for _ in 0..ROUNDS {
            for ((contender, &ops), times) in contenders.iter_mut().zip(&turns).zip(&mut times) {
                times.push((contender.run)(ops).as_nanos() as f64 / ops as f64);
            }
        }
        let median = |mut times: Vec<f64>| {
            times.sort_by(f64::total_cmp);
            times[ROUNDS / 2]
        };
        let names = contenders.into_iter().map(|contender| contender.name);
        self.figures("ns", names.zip(times.into_iter().map(median)));
    }

    /// Records figures that were measured some other way, ours first. Less is better.
    pub fn figures<N: Into<String>>(self, unit: &str, figures: impl IntoIterator<Item = (N, f64)>) {
        let figure = |(name, value): (N, f64)| Figure { name: name.into(), value };
        self.table.outcomes.push(Outcome {
            work: self.work,
            unit: unit.into(),
            figures: figures.into_iter().map(figure).collect(),
            goal: self.goal,
        });
    }
}

impl std::fmt::Debug for Row<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Row").field(&self.work).finish()
    }
}
