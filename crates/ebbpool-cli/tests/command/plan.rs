use serde_json::{Value, json};

use crate::Sandbox;

fn json(sandbox: &Sandbox, words: &str) -> Value {
    serde_json::from_str(&sandbox.run(&format!("plan --json {words}"))).unwrap()
}

#[test]
fn json_has_the_sizes_in_bytes_and_each_tasks_range() {
    let plan = json(&Sandbox::with("conf", "spark.executor.memory 1g"), "conf");
    assert_eq!(plan["heap"]["budget"], 455_501_414);
    assert_eq!(plan["heap"]["protected"], 227_750_707);
    assert_eq!(plan["sources"]["system"], "spark.executor.memory = 1g (conf, line 1)");
    let two_tasks = json!({
        "tasks": 2,
        "cache_empty": { "floor": 113_875_353, "cap": 227_750_707 },
        "cache_full": { "floor": 56_937_676, "cap": 113_875_353 },
    });
    assert_eq!(plan["heap"]["shares"][1], two_tasks);
}

#[test]
fn legacy_mode_shows_its_three_regions() {
    let plan = json(&Sandbox::new(), "--memory 1g --conf spark.memory.useLegacyMode=true");
    assert_eq!(plan["policy"], "static");
    let regions = ["execution", "protected", "unroll"].map(|name| &plan["heap"][name]);
    assert_eq!(regions, [171_798_691, 579_820_584, 115_964_116]);
}

#[test]
fn conf_wins_over_the_file_and_memory_over_both() {
    let sandbox = Sandbox::with("conf", "spark.executor.memory 1g");
    let conf = "--conf spark.executor.memory=2g conf";
    assert_eq!(json(&sandbox, conf)["system"], 2_u64 << 30);
    assert_eq!(json(&sandbox, &format!("--memory 3g {conf}"))["system"], 3_u64 << 30);
}

#[test]
fn memory_wins_over_a_bad_value_in_the_file() {
    for key in ["executor", "testing", "driver"] {
        for value in ["lots", "1.5g", "100m"] {
            let conf = format!("spark.master local\nspark.{key}.memory {value}");
            assert_eq!(
                json(&Sandbox::with("conf", &conf), "--memory 3g conf")["system"],
                3_u64 << 30
            );
        }
    }
}

#[test]
fn local_mode_sizes_from_the_drivers_memory() {
    let sandbox = Sandbox::with("conf", "spark.executor.memory 1g\nspark.driver.memory 2048");
    for (master, gib, idle) in [
        ("local", 2_u64, "executor"),
        ("local[*]", 2, "executor"),
        ("local[4,2]", 2, "executor"),
        ("local-cluster[2,1,1024]", 1, "driver"),
        ("yarn", 1, "driver"),
    ] {
        let plan = json(&sandbox, &format!("--conf spark.master={master} conf"));
        assert_eq!(plan["system"], gib << 30, "{master}");
        let [warning] = &plan["warnings"].as_array().unwrap()[..] else { panic!("{plan}") };
        assert!(warning.as_str().unwrap().starts_with(&format!("spark.{idle}.memory")), "{plan}");
    }
}

#[test]
fn the_table_shows_each_figure_beside_its_source() {
    let table = Sandbox::new().run("plan --conf spark.executor.memory=1g");
    let reserved = table.lines().find(|line| line.contains("reserved")).unwrap();
    assert!(reserved.contains("314572800") && reserved.ends_with("the default"), "{table}");
}

#[test]
fn warnings_go_to_standard_error_and_into_the_json() {
    let words = "plan --json --memory 1g --conf spark.driver.memory=1g";
    let output = Sandbox::new().command(words).output().unwrap();
    assert!(output.stderr.starts_with(b"warning: spark.driver.memory has no effect"));
    let plan: Value = serde_json::from_str(&crate::succeeded(output)).unwrap();
    assert_eq!(plan["warnings"].as_array().unwrap().len(), 1);
}

#[test]
fn bad_input_is_named() {
    let sandbox = Sandbox::with("conf", "\nspark.executor.memory 400m");
    sandbox.refuse("plan conf", &["spark.executor.memory", "line 2", "450"]);
    sandbox.refuse("plan missing.conf", &["missing.conf"]);
    sandbox.refuse("plan --conf spark.executor.memory", &["KEY=VALUE"]);
    sandbox.refuse("plan --memory 1.5g", &["--memory", "1536m"]);
}
