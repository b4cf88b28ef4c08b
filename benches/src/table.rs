//! Running the contenders of each row.

use std::time::{Duration, SystemTime};

use criterion::{Criterion, SamplingMode};

use crate::{Figure, Outcome, estimates, markdown, results_folder};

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
            .output_directory(&estimates::folder(topic))
            .sample_size(10)
            .nresamples(2000)
            .warm_up_time(Duration::from_millis(100))
            .measurement_time(Duration::from_millis(400))
            .configure_from_args();
        Self { topic, criterion, outcomes: Vec::new() }
    }

    /// Starts on a row.
    pub fn row<'a>(&'a mut self, work: impl Into<String>) -> Row<'a> {
        Row {
            table: self,
            work: work.into(),
            contenders: Vec::new(),
            outside: None,
            is_headline: false,
        }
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

/// One piece of work. The first contender is ours, and is set against the best of the rest.
#[must_use = "call `time` or `figures` to fill the row in"]
pub struct Row<'a> {
    table: &'a mut Table,
    work: String,
    contenders: Vec<Contender<'a>>,
    outside: Option<(String, f64)>,
    is_headline: bool,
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

    /// Adds a peer that cannot run in this process, with the nanoseconds that it has measured.
    pub fn outside(self, name: impl Into<String>, nanoseconds: f64) -> Self {
        Self { outside: Some((name.into(), nanoseconds)), ..self }
    }

    /// Puts the row in the summary and the plot of `cargo ratios`.
    pub fn headline(self) -> Self {
        Self { is_headline: true, ..self }
    }

    /// Has criterion time the contenders, and takes its medians, in nanoseconds an operation.
    pub fn time(mut self) {
        let start = SystemTime::now();
        let mut group = self.table.criterion.benchmark_group(&self.work);
        group.sampling_mode(SamplingMode::Flat);
        let mut names = Vec::new();
        for Contender { name, mut run } in self.contenders.drain(..) {
            let mut is_set_up = false;
            group.bench_function(&name, |bencher| {
                // Lazy set-up must not count towards the warm-up, which sizes the samples.
                if !std::mem::replace(&mut is_set_up, true) {
                    run(1);
                }
                bencher.iter_custom(&mut run);
            });
            names.push(name);
        }
        group.finish();

        let medians = estimates::medians(self.table.topic, &self.work, start);
        let figure = |name: String| medians.get(&name).map(|&median| (name, median));
        if let Some(mut figures) = names.into_iter().map(figure).collect::<Option<Vec<_>>>() {
            figures.extend(self.outside.take());
            self.figures("ns", figures);
        }
    }

    /// Records what criterion cannot measure, such as a size or one long wait. Ours comes first, and
    /// less is better.
    pub fn figures<N: Into<String>>(self, unit: &str, figures: impl IntoIterator<Item = (N, f64)>) {
        let figure = |(name, value): (N, f64)| Figure { name: name.into(), value };
        self.table.outcomes.push(Outcome {
            work: self.work,
            unit: unit.into(),
            figures: figures.into_iter().map(figure).collect(),
            is_headline: self.is_headline,
        });
    }
}

impl std::fmt::Debug for Row<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Row").field(&self.work).finish()
    }
}
