//! The grammar of a script: one setting or operation a line.

use std::fmt;
use std::str::SplitWhitespace;

use anyhow::{Context, Result, bail, ensure};
use ebbpool::Mode;

#[derive(Debug)]
pub(super) enum Line<'a> {
    Blank,
    Set { key: &'a str, value: &'a str },
    Run(Operation, Mode),
}

#[derive(Debug)]
pub(super) enum Operation {
    Limits,
    Acquire { task: u64, bytes: u64 },
    Release { task: u64, bytes: u64 },
    Finish { task: u64 },
    Put(Block, u64),
    Get(Block),
    Pin(Block),
    Unpin(Block),
    Remove(Block),
    Unroll(Block, u64),
    Commit(Block, u64),
    Abort(Block),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Block {
    Partition { dataset: i32, index: i32 },
    Named(Box<str>),
}

impl Block {
    pub(super) fn dataset(&self) -> Option<u64> {
        match self {
            Self::Partition { dataset, .. } => Some(dataset.cast_unsigned().into()),
            Self::Named(_) => None,
        }
    }
}

impl fmt::Display for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Partition { dataset, index } => write!(f, "{dataset}/{index}"),
            Self::Named(name) => f.write_str(name),
        }
    }
}

pub(super) fn parse(line: &str) -> Result<Line<'_>> {
    let code = line.split_once('#').map_or(line, |(code, _comment)| code);
    let mut words = Words(code.split_whitespace());
    let operation = match words.0.next() {
        None => return Ok(Line::Blank),
        Some("set") => {
            let setting = Line::Set { key: words.next("KEY")?, value: words.next("VALUE")? };
            ensure!(words.0.next().is_none(), "VALUE must be one word");
            return Ok(setting);
        }
        Some("limits") => Operation::Limits,
        Some("acquire") => Operation::Acquire { task: words.task()?, bytes: words.bytes()? },
        Some("release") => Operation::Release { task: words.task()?, bytes: words.bytes()? },
        Some("finish") => Operation::Finish { task: words.task()? },
        Some("put") => Operation::Put(words.block()?, words.bytes()?),
        Some("get") => Operation::Get(words.block()?),
        Some("pin") => Operation::Pin(words.block()?),
        Some("unpin") => Operation::Unpin(words.block()?),
        Some("remove") => Operation::Remove(words.block()?),
        Some("unroll") => Operation::Unroll(words.block()?, words.bytes()?),
        Some("commit") => Operation::Commit(words.block()?, words.bytes()?),
        Some("abort") => Operation::Abort(words.block()?),
        Some(_) => bail!(
            "unknown operation; use set, limits, acquire, release, finish, put, get, pin, unpin, \
             remove, unroll, commit or abort"
        ),
    };
    match (words.0.next(), words.0.next()) {
        (None, _) => Ok(Line::Run(operation, Mode::Heap)),
        (Some("offheap"), None) => Ok(Line::Run(operation, Mode::OffHeap)),
        _ => bail!("only the word offheap may follow an operation"),
    }
}

struct Words<'a>(SplitWhitespace<'a>);

impl<'a> Words<'a> {
    fn next(&mut self, name: &str) -> Result<&'a str> {
        self.0.next().with_context(|| format!("{name} is missing"))
    }

    fn task(&mut self) -> Result<u64> {
        self.number("TASK")
    }

    fn bytes(&mut self) -> Result<u64> {
        self.number("BYTES")
    }

    fn number(&mut self, name: &str) -> Result<u64> {
        let number = self.next(name)?.parse().ok();
        number.with_context(|| format!("{name} must be a whole number from 0 to {}", u64::MAX))
    }

    fn block(&mut self) -> Result<Block> {
        let word = self.next("BLOCK")?;
        match word.split_once('/').map(|(dataset, index)| (dataset.parse(), index.parse())) {
            None => Ok(Block::Named(word.into())),
            Some((Ok(dataset), Ok(index))) => Ok(Block::Partition { dataset, index }),
            Some(_) => bail!("BLOCK must be two 32-bit integers, such as 1/0, or a word with no /"),
        }
    }
}
