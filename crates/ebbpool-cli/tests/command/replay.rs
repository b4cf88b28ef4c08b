use std::fs::{self, File};
use std::path::Path;

use crate::Sandbox;

/// Settings for a budget of 1000 bytes, none of it protected.
const SETTINGS: &str = "set spark.testing.memory 1000\nset spark.testing.reservedMemory 0\n\
                        set spark.memory.fraction 1\nset spark.memory.storageFraction 0\n";

/// `EBBPOOL_SCRIPTS` names another folder of scripts, such as one from `generate.py`.
#[test]
fn every_script_gets_real_sparks_answers() {
    let own = || Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/scripts");
    let folder = std::env::var_os("EBBPOOL_SCRIPTS").map_or_else(own, Into::into);
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let scripts: Vec<_> = paths.filter(|path| path.extension() == Some("ops".as_ref())).collect();
    assert!(!scripts.is_empty());

    let sandbox = Sandbox::new();
    for script in scripts {
        let output = sandbox.command("replay").arg(script.canonicalize().unwrap()).output();
        let answers = crate::succeeded(output.unwrap());
        let expected = fs::read_to_string(script.with_extension("expected")).unwrap();
        for (pair, number) in answers.lines().zip(expected.lines()).zip(1..) {
            assert_eq!(pair.0, pair.1, "{}, answer {number}", script.display());
        }
        assert_eq!(answers, expected, "{}", script.display());
    }
}

#[test]
fn line_ends_comments_and_a_byte_order_mark_change_nothing() {
    let script = format!("\u{feff}{SETTINGS}put 1/0 800 # cached\n\n\tacquire  7\t300");
    for line_end in ["\n", "\r\n", "\r"] {
        let answers = Sandbox::with("ops", script.replace('\n', line_end)).run("replay ops");
        assert_eq!(answers, "stored | 0 800\ngranted 300 | 300 0 | 1/0\n");
    }
}

#[test]
fn a_malformed_script_gets_an_error_that_names_the_line() {
    for (line, cause) in [
        ("evict 1/0", "unknown operation"),
        ("acquire 1", "BYTES is missing"),
        ("acquire 1 0", "at least 1"),
        ("acquire one 5", "TASK must be"),
        ("release 1 -5", "BYTES must be"),
        ("put 1/x 5", "BLOCK must be"),
        ("put 1/0 5 onheap", "offheap"),
        ("unpin 1/0", "not pinned"),
        ("commit 1/0 5", "unroll"),
        ("abort 1/0", "unroll"),
        ("put open 5", "being unrolled"),
        ("unroll open 5 offheap", "being unrolled"),
        ("set spark.memory.fraction 0.5", "before operations"),
    ] {
        let sandbox = Sandbox::with("ops", format!("{SETTINGS}unroll open 1\n{line}\nlimits\n"));
        sandbox.refuse("replay ops", &["ops, line 6", line, cause]);
    }
    Sandbox::with("ops", "limits").refuse("replay ops", &["line 1", "spark.testing.memory"]);
}

#[test]
fn the_largest_numbers_do_not_wrap_around() {
    let max = u64::MAX;
    let script = format!(
        "{SETTINGS}put a {max}\nunroll a 1\nunroll a {max}\ncommit a {max}\n\
         acquire {max} {max}\nrelease {max} {max}"
    );
    let answers = "refused | 0 0\nreserved | 0 1\nrefused | 0 1\nrefused | 0 1\n\
                   granted 999 | 999 1\nreleased 999 | 0 1\n";
    assert_eq!(Sandbox::with("ops", script).run("replay ops"), answers);
}

#[test]
fn a_script_over_the_limit_is_refused() {
    let sandbox = Sandbox::new();
    File::create(sandbox.0.path().join("ops")).unwrap().set_len((64 << 20) + 1).unwrap();
    sandbox.refuse("replay ops", &["limit of 64"]);
}
