use fastrand::Rng;

use crate::Sandbox;

/// What `LC_ALL=C sort` prints.
fn sorted(text: &[u8]) -> Vec<u8> {
    let lines = text.split_inclusive(|&byte| byte == b'\n');
    let mut lines: Vec<_> = lines.map(|line| line.strip_suffix(b"\n").unwrap_or(line)).collect();
    lines.sort_unstable();
    lines.iter().flat_map(|line| line.iter().chain(b"\n")).copied().collect()
}

pub(crate) fn lines(count: usize, mut line: impl FnMut(&mut Rng) -> Vec<u8>) -> Vec<u8> {
    let mut random = Rng::with_seed(1);
    (0..count).flat_map(|_| line(&mut random).into_iter().chain([b'\n'])).collect()
}

/// Up to `max` bytes that are on either side of the newline, or at the ends of the range.
pub(crate) fn awkward(random: &mut Rng, max: usize) -> Vec<u8> {
    (0..random.usize(..=max)).map(|_| b"\0\t\ra\xff"[random.usize(..5)]).collect()
}

/// Sorts `text`, checks the output, and returns the report.
#[track_caller]
fn sort(text: &[u8], options: &str) -> String {
    let sandbox = Sandbox::with("in", text);
    let report = sandbox.run(&format!("demo in --output out {options}"));
    assert!(sandbox.read("out") == sorted(text), "wrong output with {options}");
    assert_eq!(sandbox.files(), ["in", "out"]);
    report
}

/// The cells of one row of the report's table.
fn row<'a>(report: &'a str, phase: &str) -> Vec<&'a str> {
    let line = report.lines().find(|line| line.starts_with(&format!("{phase}  "))).unwrap();
    line.split("  ").map(str::trim).filter(|cell| !cell.is_empty()).collect()
}

fn spilled(report: &str) -> bool {
    row(report, "total")[4] != "0 B"
}

#[test]
fn the_smallest_inputs_are_sorted() {
    for text in
        ["", "\n", "\n\n", "a", "b\na", "b\r\na\r\n", "a\0\na\na\0\0\na\t", "\u{feff}b\na\n"]
    {
        assert!(!spilled(&sort(text.as_bytes(), "--tasks 3")));
    }
}

#[test]
fn every_policy_and_evictor_sorts_with_any_number_of_tasks() {
    let text = lines(90_000, |random| awkward(random, 40));
    for policy in ["unified", "static", "elastic"] {
        for (evictor, tasks) in [("lru", 1), ("clock", 3), ("lirs", u64::MAX)] {
            let options =
                format!("--budget 3m --policy {policy} --evictor {evictor} --tasks {tasks}");
            assert!(spilled(&sort(&text, &options)));
        }
    }
}

#[test]
fn input_that_fits_is_not_spilled() {
    let text = lines(100_000, |random| awkward(random, 40));
    assert!(!spilled(&sort(&text, "--budget 64m --tasks 4")));
    assert!(!spilled(&sort(&text, "--budget 64t")));
}

#[test]
fn tiny_budgets_merge_in_several_passes() {
    let text = lines(15_000, |random| awkward(random, 30));
    for budget in ["4k", "17k", "64k"] {
        let report = sort(&text, &format!("--budget {budget}"));
        assert_ne!(row(&report, "merge")[4], "0 B", "{report}");
    }
}

#[test]
fn very_short_lines_fit_although_their_index_is_larger_than_they_are() {
    sort(&[b'\n'; 200_000], "--budget 1m --tasks 2");
    sort(&lines(100_000, |random| awkward(random, 2)), "--budget 1m --tasks 2");
}

#[test]
fn long_common_prefixes_are_sorted() {
    let shared = lines(3000, |random| [vec![b'p'; 500], awkward(random, 9)].concat());
    let nested =
        lines(3000, |random| [vec![b'p'; random.usize(..900)], awkward(random, 2)].concat());
    for text in [shared, nested] {
        sort(&text, "--budget 1m");
        sort(&text, "--budget 64m --tasks 1");
    }
}

#[test]
fn a_line_longer_than_a_tasks_share_runs_fewer_tasks() {
    let mut text = lines(2000, |random| awkward(random, 300));
    text.extend(lines(5, |random| [vec![b'a'; 1_500_000], awkward(random, 3)].concat()));
    text.extend(lines(2000, |random| awkward(random, 300)));
    let report = sort(&text, "--budget 8m --tasks 8");
    assert!(report.contains("2 of 8 tasks") && spilled(&report), "{report}");
}

#[test]
fn a_line_is_either_sorted_or_refused_as_too_long() {
    let sandbox = Sandbox::new();
    let mut outcomes = Vec::new();
    for len in (0..24).map(|step| 1000 + 701 * step) {
        let text = lines(9, |random| [vec![b'a'; len], awkward(random, 3)].concat());
        sandbox.write("in", &text);
        let output = sandbox.command("demo in --budget 64k --output out").output().unwrap();
        outcomes.push(output.status.success());
        if output.status.success() {
            assert!(sandbox.read("out") == sorted(&text));
        } else {
            crate::failed(output, &["too long", "--budget"]);
        }
    }
    assert!(outcomes[0] && !outcomes[23] && outcomes.is_sorted_by(|a, b| a >= b), "{outcomes:?}");
}

#[test]
fn with_no_file_the_sort_takes_memory_from_the_cache_and_the_rest_still_hits() {
    let sandbox = Sandbox::new();
    let report = sandbox.run("demo --budget 4m --tasks 2 --svg timeline.svg");
    assert_eq!(row(&report, "scan")[2..4], ["0.0%", "0 B"], "{report}");
    assert!(row(&report, "sort")[3].ends_with("MiB") && spilled(&report), "{report}");
    assert_ne!(row(&report, "rescan")[2], "0.0%", "{report}");

    let svg = String::from_utf8(sandbox.read("timeline.svg")).unwrap();
    assert!(svg.starts_with("<svg") && svg.contains("execution") && svg.contains("<polygon"));
}

#[test]
fn a_dash_is_standard_input_or_output() {
    let sandbox = Sandbox::with("in", "b\na");
    let input = std::fs::File::open(sandbox.0.path().join("in")).unwrap();
    let output = sandbox.command("demo - --output -").stdin(input).output().unwrap();
    assert_eq!(crate::succeeded(output), "a\nb\n");
    assert_eq!(sandbox.files(), ["in"]);
}

#[cfg(unix)]
#[test]
fn pipes_work_as_input_and_output_and_the_report_keeps_out_of_the_way() {
    let script = "printf 'b\\na\\n' | \"$0\" demo /dev/stdin --output /dev/stdout";
    let shell = Sandbox::new();
    let output = shell.program("sh").args(["-c", script, env!("CARGO_BIN_EXE_ebbpool")]).output();
    assert_eq!(crate::succeeded(output.unwrap()), "a\nb\n");
}

#[cfg(unix)]
#[test]
fn an_output_keeps_its_permissions_and_is_written_through_a_link() {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::{PermissionsExt, symlink};

    let sandbox = Sandbox::with("in", "b\na\n");
    let [real, link] = ["real", "link"].map(|name| sandbox.0.path().join(name));
    sandbox.write("real", "old");
    fs::set_permissions(&real, Permissions::from_mode(0o640)).unwrap();
    symlink("real", &link).unwrap();

    sandbox.run("demo in --output link");
    assert_eq!(sandbox.read("real"), b"a\nb\n");
    assert_eq!(real.metadata().unwrap().permissions().mode() & 0o777, 0o640);
    assert!(link.is_symlink());
}

#[test]
fn a_process_limit_takes_the_place_of_the_budget_and_shows_in_both_timelines() {
    let text = lines(900_000, |random| awkward(random, 40));
    let sandbox = Sandbox::with("in", &text);
    let report = sandbox.run("demo in --memory 40m --output out --svg picture");
    assert!(sandbox.read("out") == sorted(&text));
    assert!(spilled(&report) && report.contains("a process of 40.0 MiB"), "{report}");
    assert!(report.contains("│▒") && report.contains("▒ unreported"), "{report}");
    let picture = String::from_utf8(sandbox.read("picture")).unwrap();
    assert!(picture.contains("\nlimit\n") && picture.contains("\nunreported\n"));

    sandbox.refuse("demo in --memory 1m", &["1.0 MiB leaves no budget", "raise the limit"]);
    sandbox.refuse("demo in --memory 40m --budget 4m", &["--memory", "--budget"]);
}

#[test]
fn an_empty_tmpdir_counts_as_unset() {
    let mut demo = Sandbox::new().command("demo --budget 4m");
    // Nothing can be created in the working folder.
    let report = crate::succeeded(demo.env("TMPDIR", "").current_dir("/dev/fd").output().unwrap());
    assert!(report.contains("rescan"), "{report}");
}
