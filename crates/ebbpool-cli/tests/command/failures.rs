//! Whatever goes wrong, the message is clear, no partial file is left and nothing is lost.

use crate::{Sandbox, failed};

#[test]
fn an_input_that_cannot_be_read_is_named() {
    let sandbox = Sandbox::new();
    sandbox.refuse("demo missing.txt --output out", &["cannot read missing.txt"]);
    sandbox.refuse("demo . --output out", &["cannot read ."]);
    sandbox.refuse("replay missing.ops", &["cannot read missing.ops"]);
    assert!(sandbox.files().is_empty());
}

#[test]
fn an_output_that_cannot_be_written_is_named() {
    let sandbox = Sandbox::with("in", "b\na\n");
    sandbox.refuse("demo in --output nowhere/out", &["cannot write nowhere/out"]);
    sandbox.refuse("demo in --output out --svg .", &["cannot write ."]);
    sandbox.refuse("demo in --output out --svg ./out", &["the same file"]);
    assert_eq!(sandbox.files(), ["in"]);
}

#[test]
fn an_output_that_is_also_the_input_is_refused() {
    let sandbox = Sandbox::with("in", "b\na\n");
    std::fs::hard_link(sandbox.0.path().join("in"), sandbox.0.path().join("alias")).unwrap();
    for option in ["--output in", "--output ./in", "--output alias", "--svg in"] {
        sandbox.refuse(&format!("demo in {option}"), &["is also the input"]);
    }
    assert_eq!(sandbox.read("in"), b"b\na\n");
}

#[test]
fn a_budget_too_small_leaves_the_old_output() {
    let sandbox = Sandbox::with("in", "x".repeat(100_000));
    sandbox.write("out", "old");
    sandbox.refuse("demo in --output out --budget 64k", &["100000 bytes is too long", "--budget"]);
    sandbox.write("in", "short");
    for budget in [0, 1, 1000] {
        sandbox.refuse(&format!("demo in --output out --budget {budget}"), &["--budget"]);
    }
    sandbox.refuse("demo in --tasks 0", &["--tasks"]);
    assert_eq!((sandbox.files().len(), sandbox.read("out")), (2, b"old".to_vec()));
}

#[test]
fn a_closed_pipe_is_reported() {
    let sandbox = Sandbox::with("in", "set spark.testing.memory 1073741824\nlimits\n");
    for words in ["plan --memory 1g", "replay in", "demo in"] {
        let (_, writer) = std::io::pipe().unwrap();
        failed(sandbox.command(words).stdout(writer).output().unwrap(), &["standard output"]);
    }
}

#[cfg(unix)]
#[test]
fn a_disk_that_takes_no_more_leaves_the_old_output() {
    use crate::demo::{awkward, lines};

    let sandbox = Sandbox::with("in", lines(50_000, |random| awkward(random, 40)));
    sandbox.write("out", "old");
    for (budget, message) in [("64m", "cannot write out"), ("1m", "spill")] {
        let script = format!("ulimit -f 100; exec \"$0\" demo in --output out --budget {budget}");
        let mut shell = sandbox.program("sh");
        failed(
            shell.args(["-c", &script, env!("CARGO_BIN_EXE_ebbpool")]).output().unwrap(),
            &[message],
        );
        assert_eq!((sandbox.files().len(), sandbox.read("out")), (2, b"old".to_vec()));
    }
}

#[cfg(unix)]
#[test]
fn an_interruption_leaves_the_old_output() {
    use std::io::Write;
    use std::process::Stdio;

    for signal in ["-INT", "-TERM"] {
        let sandbox = Sandbox::with("out", "old");
        let mut command = sandbox.command("demo /dev/stdin --output out");
        let mut child = command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        // This is more than a pipe holds, so it returns only once the demo is under way.
        let mut input = child.stdin.take().unwrap();
        input.write_all(&vec![b'\n'; 4 << 20]).unwrap();
        assert_eq!(sandbox.files().len(), 2, "the unfinished output exists");

        sandbox
            .program("sh")
            .args(["-c", &format!("kill {signal} {}", child.id())])
            .status()
            .unwrap();
        failed(child.wait_with_output().unwrap(), &["interrupted"]);
        assert_eq!(
            (sandbox.files(), sandbox.read("out")),
            (vec!["out".to_owned()], b"old".to_vec())
        );
    }
}
