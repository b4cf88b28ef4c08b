//! The `ebbpool` command. It uses only the public API of the library.

#![forbid(unsafe_code)]

mod demo;
mod plan;
mod replay;
mod table;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

/// One memory budget for a data engine, shared by running work and cached blocks.
#[derive(Debug, Parser)]
#[command(name = "ebbpool", version)]
enum Command {
    /// Scan a file through the cache, sort it in the same budget, and scan it again
    Demo(demo::Options),
    /// Show how Spark's settings divide memory, and where each figure comes from
    Plan(plan::Options),
    /// Run a script of memory operations and print what Spark would answer
    Replay(replay::Options),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Demo(options) => demo::run(&options),
        Command::Plan(options) => plan::run(&options),
        Command::Replay(options) => replay::run(&options),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tell("error", describe(&error));
            ExitCode::FAILURE
        }
    }
}

/// An error and its causes on one line, leaving out any cause that is quoted already.
fn describe(error: &anyhow::Error) -> String {
    let causes = error.chain().skip(1).map(ToString::to_string);
    causes.fold(error.to_string(), |message, cause| {
        if message.contains(&cause) { message } else { format!("{message}: {cause}") }
    })
}

/// Writes a message to standard error. Unlike `eprintln!`, it does not panic on a closed pipe.
fn tell(level: &str, message: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "{level}: {message}");
}

/// Writes a command's result to standard output.
fn print(text: &str) -> anyhow::Result<()> {
    let mut stdout = io::stdout().lock();
    let written = stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush());
    anyhow::Context::context(written, "cannot write to standard output")
}
