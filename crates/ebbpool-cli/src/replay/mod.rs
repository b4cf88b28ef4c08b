//! `ebbpool replay`: runs a script of Spark's memory operations on a real manager.

mod script;
mod session;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use ebbpool::stats::ByteSize;
use ebbpool::{MIB, MemoryManager, Settings, SettingsErrorKind};

use self::script::Line;
use self::session::Session;

const MAX_SCRIPT_BYTES: u64 = 64 * MIB;
const HEAP_SIZE_KEY: &str = "spark.testing.memory";

#[derive(Debug, clap::Args)]
pub(crate) struct Options {
    /// The script: `set KEY VALUE` lines, then one operation a line (at most 64 MiB)
    #[arg(value_name = "FILE.ops")]
    file: PathBuf,
}

pub(crate) fn run(Options { file }: &Options) -> Result<()> {
    let bytes = read(file).with_context(|| format!("cannot read {}", file.display()))?;
    let mut answers = String::new();
    let outcome = answer(&bytes, &mut answers);
    crate::print(&answers)?;
    outcome.map_err(|error| anyhow!("{}, {error:#}", file.display()))
}

/// Appends the answers to `script`, up to the first line that cannot be run.
fn answer(script: &[u8], answers: &mut String) -> Result<()> {
    let script = encoding_rs::UTF_8.decode(script).0;
    let mut replay = Replay::Configuring { settings: Settings::new(), has_heap_size: false };
    // A line ends with LF, CRLF or a lone CR.
    let lines = script.lines().flat_map(|line| line.split('\r'));
    lines.zip(1_u64..).try_for_each(|(line, number)| {
        replay.step(line, answers).with_context(|| {
            let excerpt = &line[..line.floor_char_boundary(60)];
            format!("line {number}: cannot run {excerpt:?}")
        })
    })
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_SCRIPT_BYTES + 1).read_to_end(&mut bytes)?;
    let limit = ByteSize(MAX_SCRIPT_BYTES);
    ensure!(bytes.len() as u64 <= MAX_SCRIPT_BYTES, "it is over the limit of {limit}; split it");
    Ok(bytes)
}

enum Replay {
    Configuring {
        settings: Settings,
        has_heap_size: bool,
    },
    Running(Box<Session>),
    /// The settings were refused, which is the script's whole answer.
    Rejected,
}

impl Replay {
    fn step(&mut self, line: &str, answers: &mut String) -> Result<()> {
        if matches!(self, Self::Rejected) {
            return Ok(());
        }
        match (script::parse(line)?, &mut *self) {
            (Line::Blank, _) | (_, Self::Rejected) => {}
            (Line::Set { key, value }, Self::Configuring { settings, has_heap_size }) => {
                *has_heap_size |= key.eq_ignore_ascii_case(HEAP_SIZE_KEY);
                settings.set(key, value);
            }
            (Line::Set { .. }, Self::Running(_)) => bail!("settings must come before operations"),
            (Line::Run(operation, mode), Self::Running(session)) => {
                session.answer(operation, mode, answers)?;
            }
            (Line::Run(..), Self::Configuring { settings, has_heap_size }) => {
                ensure!(*has_heap_size, "start the script with `set {HEAP_SIZE_KEY} BYTES`");
                *self = Self::start(std::mem::take(settings), answers)?;
                self.step(line, answers)?;
            }
        }
        Ok(())
    }

    fn start(settings: Settings, answers: &mut String) -> Result<Self> {
        let builder = MemoryManager::builder().settings(settings);
        let Err(error) = builder.plan() else {
            return Ok(Self::Running(Box::new(Session::new(builder.build()?))));
        };
        answers.push_str(match error.kind() {
            SettingsErrorKind::SystemMemory => "error system-memory\n",
            SettingsErrorKind::ExecutorMemory => "error executor-memory\n",
            SettingsErrorKind::OffHeapSize => "error off-heap-size\n",
            _ => "error bad-value\n",
        });
        Ok(Self::Rejected)
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::answer;

    fn pick(random: &mut Rng, words: &str) -> String {
        random.choice(Vec::from_iter(words.split(' '))).unwrap().to_owned()
    }

    /// A line that is well formed, although it may be out of place or have an extreme number.
    fn line(random: &mut Rng) -> String {
        let block = pick(random, "a é 1/0 1/1 -1/2147483647");
        let [task, bytes] = [(); 2].map(|()| pick(random, "1 2 400 1000 0 18446744073709551615"));
        let operation = match random.u8(..8) {
            0..3 => format!("{} {task} {bytes}", pick(random, "acquire release")),
            3..6 => format!("{} {block} {bytes}", pick(random, "put put unroll unroll commit")),
            6 => format!("{} {block}", pick(random, "get pin pin remove unpin abort")),
            _ => format!("finish {task}"),
        };
        operation + if random.bool() { "\n" } else { " offheap\n" }
    }

    #[test]
    fn arbitrary_bytes_get_answers_or_an_error_on_one_line() {
        let mut random = Rng::with_seed(1);
        let (mut answers, mut errors) = (String::new(), 0);
        for _ in 0..3000 {
            let mut script = b"set spark.testing 1\nset spark.testing.memory 2000\n\
                               set spark.memory.offHeap.size 1000\n"
                .to_vec();
            script.extend((0..20).flat_map(|_| line(&mut random).into_bytes()));
            let start = random.usize(..script.len());
            let noise = (0..random.usize(..100) >> random.u8(..8)).map(|_| random.u8(..));
            script.splice(start..start, noise);

            if let Err(error) = answer(&script, &mut answers) {
                let message = format!("{error:#}");
                assert!(message.starts_with("line ") && !message.contains(char::is_control));
                errors += 1;
            }
        }
        assert!(errors > 1000 && answers.lines().count() > 10_000, "the scripts go deep enough");
    }
}
