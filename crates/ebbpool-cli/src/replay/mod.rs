//! `ebbpool replay`: runs a script of Spark's memory operations on a real manager.

mod script;
mod session;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use ebbpool::{ByteSize, MIB, MemoryManager, Settings, SettingsErrorKind};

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
    let script = encoding_rs::UTF_8.decode(&bytes).0;

    let mut replay = Replay::Configuring { settings: Settings::new(), has_heap_size: false };
    let mut answers = String::new();
    // A line ends with LF, CRLF or a lone CR.
    let lines = script.lines().flat_map(|line| line.split('\r'));
    let outcome = lines.zip(1_u64..).try_for_each(|(line, number)| {
        replay.step(line, &mut answers).with_context(|| {
            let excerpt = &line[..line.floor_char_boundary(60)];
            format!("{}, line {number}: cannot run {excerpt:?}", file.display())
        })
    });
    crate::print(&answers)?;
    outcome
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
