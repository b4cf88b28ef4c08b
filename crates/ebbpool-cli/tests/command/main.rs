//! The command, run as users run it.

mod demo;
mod failures;
mod plan;
mod replay;

use std::fs;
use std::process::{Command, Output};

use tempfile::TempDir;

/// An empty folder that the command runs in, and spills to.
struct Sandbox(TempDir);

impl Sandbox {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn with(name: &str, bytes: impl AsRef<[u8]>) -> Self {
        let sandbox = Self::new();
        sandbox.write(name, bytes);
        sandbox
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), bytes).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }

    fn files(&self) -> Vec<String> {
        let names = fs::read_dir(&self.0).unwrap().map(|entry| entry.unwrap().file_name());
        let mut names: Vec<_> = names.map(|name| name.into_string().unwrap()).collect();
        names.sort();
        names
    }

    fn program(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.0).env("TMPDIR", self.0.path());
        command
    }

    fn command(&self, words: &str) -> Command {
        let mut command = self.program(env!("CARGO_BIN_EXE_ebbpool"));
        command.args(words.split_whitespace());
        command
    }

    /// Runs a command that must succeed, and returns its standard output.
    #[track_caller]
    fn run(&self, words: &str) -> String {
        succeeded(self.command(words).output().unwrap())
    }

    /// Runs a command that must fail with a message that has every one of `parts`.
    #[track_caller]
    fn refuse(&self, words: &str, parts: &[&str]) {
        failed(self.command(words).output().unwrap(), parts);
    }
}

#[track_caller]
fn succeeded(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn failed(output: Output, parts: &[&str]) {
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(matches!(output.status.code(), Some(1 | 2 | 130)), "{}: {message}", output.status);
    for part in parts {
        assert!(message.contains(part), "{message:?} lacks {part:?}");
    }
}
