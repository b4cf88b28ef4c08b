//! `ebbpool demo`: a scan, a sort and another scan of one file, in one budget.

mod blocks;
mod census;
mod destination;
mod generate;
mod input;
mod options;
mod pages;
mod recorder;
mod report;
mod sort;
mod svg;

use std::io::{self, Write};

use anyhow::{Context, Result, anyhow, ensure};
use ebbpool::stats::ByteSize;
use ebbpool::{Disk, MIB, MemoryManager};

use self::blocks::Blocks;
use self::census::Census;
use self::destination::Destination;
use self::input::Input;
pub(crate) use self::options::Options;
use self::recorder::Recorder;
use self::report::Report;
use self::sort::{Limits, Sort};

/// However large the budget, the demo generates no more text than this.
const MAX_GENERATED_BYTES: u64 = 256 * MIB;

pub(crate) fn run(options: &Options) -> Result<()> {
    destination::discard_on_interrupt()?;
    let [mut output, mut svg] = destinations(options)?;

    let report = match &mut output {
        Some(output) => work(options, output)?,
        None => work(options, io::sink())?,
    };
    if let Some(svg) = &mut svg {
        svg.write_all(svg::render(&report)?.as_bytes())?;
    }

    let files = [output, svg].into_iter().flatten();
    let mut stdout_is_taken = false;
    for file in files {
        stdout_is_taken |= file.is_stdout();
        file.commit()?;
    }
    if stdout_is_taken {
        return Ok(io::stderr().write_all(report.render().as_bytes())?);
    }
    crate::print(&report.render())
}

/// Opens the sorted output and the picture before any work is done, so that a bad name costs nothing.
fn destinations(options: &Options) -> Result<[Option<Destination>; 2]> {
    let [output, svg] = [&options.output, &options.svg].map(|path| {
        let Some(path) = path else { return Ok(None) };
        let is_input =
            |input| path.is_file() && same_file::is_same_file(input, path).unwrap_or(false);
        let name = path.display();
        ensure!(
            !options.file.as_ref().is_some_and(is_input),
            "{name} is also the input; name another file"
        );
        Destination::create(path).map(Some)
    });
    let (output, svg) = (output?, svg?);
    let collide = output.as_ref().zip(svg.as_ref()).is_some_and(|(a, b)| a.collides_with(b));
    ensure!(!collide, "--output and --svg are the same file; name two");
    Ok([output, svg])
}

fn work(options: &Options, output: impl Write) -> Result<Report> {
    let manager = options.manager()?;
    let budget = manager.heap().layout().budget();
    let limits = |tasks, census: &Census| {
        Limits::new(guaranteed(&manager), tasks, census)
            .map_err(|error| anyhow!("{error}; raise {}", options.size_option()))
    };
    // A budget that is too small for any input is refused before this one is read.
    limits(1, &Census::new())?;

    let disk = Disk::new(Disk::temp_dir())?;
    let input = match &options.file {
        Some(path) => Input::open(path)?,
        None => generate::access_log(budget.min(MAX_GENERATED_BYTES))
            .and_then(|file| Input::new("generated text", file))
            .with_context(|| format!("cannot generate text in {}", disk.folder().display()))?,
    };
    let cache = options.cache(&manager);
    let mut recorder = Recorder::start(manager.clone(), cache.clone(), input.len())?;
    let output = recorder.progress.wrap_write(output);
    let blocks = Blocks::new(input, cache, budget, recorder.progress.clone());

    let census = recorder.phase("scan", || 0, || blocks.scan())?;
    let limits = limits(options.tasks(), &census)?;
    let sort = Sort::new(&manager, disk, limits);
    let parts = recorder.phase("sort", || sort.spilled_bytes(), || sort.sort(&blocks))?;
    let lines = recorder.phase("merge", || sort.spilled_bytes(), || sort.merge(parts, output))?;
    let again = recorder.phase("rescan", || 0, || blocks.scan())?;

    let input = blocks.input();
    ensure!(lines == census.lines && again == census, "{} changed while it was read", input.name());
    let tasks = match limits.tasks as u64 {
        tasks if tasks < options.tasks() => format!("{tasks} of {} tasks", options.tasks()),
        1 => "1 task".to_owned(),
        tasks => format!("{tasks} tasks"),
    };
    Ok(recorder.finish(format!(
        "{lines} lines ({}) sorted by {tasks} in {} ({})",
        ByteSize(input.len()),
        options.size(),
        options.rules(),
    )))
}

/// The execution memory that is available however full the cache is. Under a process limit the budget
/// moves, and the sort's own threads will lower it.
fn guaranteed(manager: &MemoryManager) -> u64 {
    let layout = manager.heap().layout();
    let bytes = layout.budget() - layout.protected;
    if manager.monitor().is_some() { bytes - bytes / 4 } else { bytes }
}
