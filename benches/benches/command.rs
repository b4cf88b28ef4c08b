//! The `ebbpool` command as a whole process: the demo beside GNU sort, then `replay` and `plan`.

use std::cell::LazyCell;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use ebbpool_benches::{Table, timed};
use fastrand::Rng;
use tempfile::TempDir;

const SORTED_BYTES: usize = 100_000_000;

type MakeLine = fn(&mut Rng) -> String;

fn main() {
    let bench = Bench { ebbpool: build(), folder: TempDir::new().unwrap() };
    let mut table = Table::new("command");

    if Command::new("sort")
        .arg("--version")
        .output()
        .is_ok_and(|o| o.stdout.starts_with(b"sort (GNU"))
    {
        bench.sort(&mut table, "random text", |rng| (0..76).map(|_| rng.alphanumeric()).collect());
        bench.sort(&mut table, "a log", log_line);
        bench.sort(&mut table, "numbers", |rng| rng.u32(..).to_string());
    } else {
        eprintln!("GNU sort is not on the path, so the demo's rows are left out");
    }
    for (operations, names) in [(400, 10), (200_000, 10), (200_000, 20_000)] {
        let work = format!("replay {operations} operations on {names} tasks and blocks");
        bench.read(&mut table, work, "replay", || script(operations, names));
    }
    for lines in [10, 25_000] {
        bench.read(&mut table, format!("plan a file of {lines} lines"), "plan", || settings(lines));
    }
    table.finish();
}

struct Bench {
    ebbpool: PathBuf,
    folder: TempDir,
}

impl Bench {
    /// The demo's time includes its two scans, and its sort has only half of the budget.
    fn sort(&self, table: &mut Table, name: &str, line: MakeLine) {
        self.write_lines(line);
        let threads = std::thread::available_parallelism().unwrap();
        let sorts = |program: &Path, words: String, output: &str, runs| {
            let sort = |_| {
                // Replacing a large file costs time of its own.
                let _ = fs::remove_file(self.path(output));
                self.run(1, program, &format!("{words} {output}"))
            };
            (0..runs).map(sort).sum()
        };
        let demo = format!("demo in --budget 24m --tasks {threads} --output");
        let sort = format!("in -S 24M --parallel {threads} -o");
        table
            .row(format!("Sort 100 MB of {name} in 24 MiB, {threads} threads"))
            .contender("ebbpool demo", |runs| sorts(&self.ebbpool, demo.clone(), "ours", runs))
            .contender("GNU sort", |runs| sorts(Path::new("sort"), sort.clone(), "theirs", runs))
            .headline()
            .time();
        if let [Ok(ours), Ok(theirs)] = ["ours", "theirs"].map(|name| fs::read(self.path(name))) {
            assert!(ours == theirs, "the two sorts disagree on {name}");
        }
        ["ours", "theirs"].into_iter().for_each(|name| _ = fs::remove_file(self.path(name)));
    }

    /// Times `subcommand` on a file of `text`.
    fn read(&self, table: &mut Table, work: String, subcommand: &str, text: impl Fn() -> String) {
        let words = LazyCell::new(|| {
            fs::write(self.path("in"), text()).unwrap();
            format!("{subcommand} in")
        });
        table.row(work).contender("ebbpool", |runs| self.run(runs, &self.ebbpool, &words)).time();
    }

    fn write_lines(&self, line: MakeLine) {
        let mut file = BufWriter::new(File::create(self.path("in")).unwrap());
        let (mut rng, mut written) = (Rng::with_seed(1), 0);
        while written < SORTED_BYTES {
            let line = line(&mut rng);
            writeln!(file, "{line}").unwrap();
            written += line.len() + 1;
        }
        file.flush().unwrap();
    }

    fn run(&self, runs: u64, program: &Path, words: &str) -> Duration {
        let mut command = Command::new(program);
        command.args(words.split(' ')).current_dir(&self.folder).env("LC_ALL", "C");
        command.stdout(Stdio::null());
        timed(runs, |_| assert!(command.status().unwrap().success(), "{command:?} failed"))
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }
}

/// Builds the command, which cargo cannot make a dependency of a benchmark, and returns its path.
fn build() -> PathBuf {
    let words = "build --release --package ebbpool-cli --message-format json-render-diagnostics";
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(words.split(' ')).current_dir(env!("CARGO_MANIFEST_DIR")).stderr(Stdio::inherit());
    let messages = cargo.output().unwrap().stdout;
    serde_json::Deserializer::from_slice(&messages)
        .into_iter::<serde_json::Value>()
        .find_map(|message| message.unwrap()["executable"].as_str().map(PathBuf::from))
        .expect("the command builds")
}

/// Lines that share a long prefix, so that comparisons go deep.
fn log_line(rng: &mut Rng) -> String {
    let [hour, minute, second, milli] = [24, 60, 60, 1000].map(|end| rng.u32(..end));
    let user = rng.u32(..1_000_000);
    format!("2026-03-01 {hour:02}:{minute:02}:{second:02}.{milli:03} INFO GET /users/{user}/orders")
}

/// Operations on a budget that is too small for them all, so that many evict or are refused.
fn script(operations: u32, names: u32) -> String {
    let mut rng = Rng::with_seed(1);
    let settings = format!("set spark.testing true\nset spark.testing.memory {}\n", names * 1000);
    let operations = (0..operations).map(|_| {
        let (name, bytes) = (rng.u32(..names), rng.u32(1..1000));
        let block = format!("{}/{name}", name % 5);
        match rng.u8(..5) {
            0 => format!("acquire {name} {bytes}\n"),
            1 => format!("release {name} {bytes}\n"),
            2 => format!("get {block}\n"),
            _ => format!("put {block} {bytes}\n"),
        }
    });
    std::iter::once(settings).chain(operations).collect()
}

/// One memory key among others, nearly all of a length that could be a misspelling of one.
fn settings(lines: u32) -> String {
    let others = (1..lines).map(|number| format!("spark.app.option.{number:07} some-value\n"));
    others.chain(["spark.executor.memory 8g\n".to_owned()]).collect()
}
