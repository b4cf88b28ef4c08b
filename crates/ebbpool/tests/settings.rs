//! Spark's settings give Spark's sizes, however they are written.

use ebbpool::{
    Elastic, GIB, MIB, MemoryManager, ParseSizeError, Plan, Settings, SettingsError,
    SettingsErrorKind as Kind, parse_size,
};

/// Plans `KEY=VALUE` words, whose keys lack their `spark.`.
fn plan(words: &str) -> Result<Plan, SettingsError> {
    let pairs = words.split(' ').map(|word| word.split_once('=').unwrap());
    let settings = pairs.map(|(key, value)| (format!("spark.{key}"), value)).collect();
    MemoryManager::builder().settings(settings).plan()
}

fn plan_file(bytes: impl AsRef<[u8]>) -> Result<Plan, SettingsError> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    MemoryManager::builder().settings(Settings::from_file(&file)?).plan()
}

fn sizes(plan: &Plan) -> (u64, u64) {
    (plan.heap.budget.bytes, plan.heap.protected.bytes)
}

#[test]
fn units_are_powers_of_1024_in_any_case() {
    for (texts, bytes) in [
        (&["7", "7b", "+7", " 007 B "][..], 7),
        (&["7k", "7KB", "7Ki", "7 KiB"], 7 << 10),
        (&["7M"], 7 << 20),
        (&["7g"], 7 << 30),
        (&["7tb"], 7 << 40),
        (&["7PiB"], 7 << 50),
        (&["9223372036854775807"], i64::MAX as u64),
    ] {
        texts.iter().for_each(|text| assert_eq!(parse_size(text), Ok(bytes), "{text}"));
    }
    for (texts, error) in [
        (&["", "g", "-1", "7x", "7gg", "7bb", "7 7", "1e9", "７"][..], ParseSizeError::Malformed),
        (&["1.5g", "1,024m", ".5g"], ParseSizeError::NotWhole),
        (&["8192p", "16384p", "99999999999999999999"], ParseSizeError::TooLarge),
    ] {
        texts.iter().for_each(|text| assert_eq!(parse_size(text), Err(error), "{text}"));
    }
}

#[test]
fn a_bare_number_is_read_in_the_unit_of_its_key() {
    for size in ["8192", "8g", "8G", "8gb"] {
        let plan = plan(&format!("executor.memory={size} memory.offHeap.size=8192")).unwrap();
        assert_eq!((plan.system.bytes, plan.off_heap.budget.bytes), (8 * GIB, 8192));
    }
}

#[test]
fn the_parts_add_up_and_name_their_sources() {
    let plan = plan_file("# sizes\nspark.executor.memory 1g\nspark.memory.fraction 0.75").unwrap();
    assert_eq!((plan.reserved.bytes, plan.user.bytes), (300 * MIB, 181 * MIB));
    assert_eq!(sizes(&plan), (543 * MIB, 543 * MIB / 2));
    assert!(plan.system.source.starts_with("spark.executor.memory = 1g"));
    assert!(plan.system.source.ends_with("line 2)"));
    assert!(plan.heap.budget.source.contains("spark.memory.fraction = 0.75"));
    assert!(plan.heap.protected.source.contains("default"));
}

#[test]
fn with_no_size_it_uses_what_the_process_may() {
    let system = MemoryManager::builder().reserved_memory(0).plan().unwrap().system;
    assert!(system.bytes >= 32 * MIB, "{system:?}");
    assert!(system.source.contains("RAM") || system.source.contains("cgroup"));
}

#[test]
fn builder_methods_match_sparks_keys_and_win_over_them() {
    let keys = "executor.memory=2g testing.reservedMemory=5 memory.fraction=0.29 \
                memory.storageFraction=0.57 memory.offHeap.size=100";
    let built = MemoryManager::builder()
        .system_memory(2 * GIB)
        .reserved_memory(5)
        .memory_fraction(0.29)
        .storage_fraction(0.57)
        .off_heap(100)
        .settings(Settings::from_iter([("spark.memory.fraction", "0.9")]))
        .plan()
        .unwrap();
    assert_eq!(sizes(&built), sizes(&plan(keys).unwrap()));
    assert_eq!(built.off_heap.protected.bytes, 56);
    assert!(built.warnings.is_empty(), "{:?}", built.warnings);

    let error = MemoryManager::builder().budget(MIB).storage_fraction(f64::NAN).plan().unwrap_err();
    assert!(error.to_string().starts_with("storage fraction cannot be"), "{error}");
}

#[test]
fn files_as_people_write_them_give_the_clean_answer() {
    let clean = "spark.executor.memory 8g\nspark.memory.fraction 0.7\n";
    let expected = sizes(&plan_file(clean).unwrap());
    assert_eq!(expected, (5_792_753_254, 2_896_376_627));

    let separators = ["\t", "=", " = ", ":", " : ", "    ", "\u{a0}", " \\\n   "];
    let line_ends = ["\r\n", "\r", " \t\n\n", " # why\n", "#why\n"];
    let mut variants: Vec<_> = separators.iter().map(|new| clean.replace(' ', new)).collect();
    variants.extend(line_ends.map(|new| clean.replace('\n', new)));
    variants.extend([
        clean.to_uppercase(),
        clean.trim_end().to_owned(),
        format!("\u{feff}{clean}"),
        clean.replace("8g", "\"8g\" # quoted").replace("0.7", "'0.7'"),
        clean.replace("0.7", "7e-1d"),
        format!("spark.executor.memory nonsense\nspark.memory.fraction 0.1\n{clean}"),
        format!("# C:\\users\nspark.local.dir C:\\users\\\\u\nspark.app.name \"é\\ud83d\n{clean}"),
        format!("{clean}spark.executor.extraJavaOptions -Da=b \\\n  -Dc=d\\"),
    ]);
    let mut variants: Vec<_> = variants.into_iter().map(String::into_bytes).collect();
    variants.push([b"spark.app.name caf\xe9\n", clean.as_bytes()].concat());
    variants.push(format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect());

    for variant in variants {
        let plan = plan_file(&variant).unwrap();
        let text = String::from_utf8_lossy(&variant);
        assert_eq!((sizes(&plan), plan.warnings), (expected, vec![]), "{text:?}");
    }
}

#[test]
fn a_bad_value_names_its_key_its_line_and_the_remedy() {
    for (line, remedy) in [
        ("spark.executor.memory 1.5g", "1536m"),
        ("spark.executor.memory", "such as 512m"),
        ("spark.executor.memory 400m", "at least 450"),
        ("spark.memory.fraction 60%", "from 0 to 1"),
        ("spark.memory.fraction NaN", "from 0 to 1"),
        ("spark.memory.fraction 0", "raise"),
        ("spark.memory.storageFraction 1", "below 1"),
        ("spark.memory.offHeap.enabled yes", "true or false"),
        ("spark.memory.offHeap.enabled true", "set spark.memory.offHeap.size"),
    ] {
        let message =
            plan_file(format!("spark.executor.memory 1g\n{line}")).unwrap_err().to_string();
        for part in [line.split(' ').next().unwrap(), "line 2", remedy] {
            assert!(message.contains(part), "{message:?} lacks {part:?}");
        }
    }
}

/// The answers are those of Spark 4.3.0, and of 2.4.8 in legacy mode.
#[test]
fn of_several_faults_the_one_that_spark_reports_wins() {
    for (words, kind) in [
        ("testing.memory=100 memory.fraction=2", Kind::BadValue),
        ("testing.memory=100 memory.storageFraction=2", Kind::BadValue),
        ("testing.memory=100 memory.storageFraction=1", Kind::SystemMemory),
        ("testing.memory=100 executor.memory=x", Kind::SystemMemory),
        ("testing.memory=100 memory.offHeap.size=x", Kind::SystemMemory),
        ("testing.memory=100 shuffle.memoryFraction=2", Kind::SystemMemory),
        ("testing.memory=100 shuffle.memoryFraction=2 memory.useLegacyMode=true", Kind::BadValue),
        ("testing.memory=1073741824 memory.fraction=2 memory.useLegacyMode=true", Kind::BadValue),
        (
            "testing.memory=1073741824 executor.memory=1m memory.offHeap.enabled=x",
            Kind::ExecutorMemory,
        ),
        ("testing.memory=1073741824 memory.offHeap.enabled=TRUE", Kind::OffHeapSize),
        (
            "testing.memory=1073741824 testing.reservedMemory=9223372036854775807",
            Kind::SystemMemory,
        ),
        ("testing.memory=0 testing=1", Kind::BadValue),
    ] {
        assert_eq!(plan(words).unwrap_err().kind(), kind, "{words}");
    }
}

#[test]
fn a_memory_key_with_no_effect_gets_one_warning() {
    for (words, warning) in [
        ("storage.memoryFraction=0.3", "spark.storage.memoryFraction has no effect unless"),
        ("memory.useLegacyMode=true memory.fraction=0.3", "spark.memory.fraction has no effect"),
        ("testing.memory=2g", "spark.executor.memory has no effect"),
        ("memory.offHeap.size=1g", "unless spark.memory.offHeap.enabled is true"),
        ("driver.memory=1g driver.memory=2g", "spark.driver.memory has no effect"),
        ("executor.memoryOverhead=1g", "spark.executor.memoryOverhead has no effect"),
        ("executor.memroy=2g", "did you mean spark.executor.memory?"),
        ("executor.cores=4 memory.storage.fraction=0.1", "mean spark.memory.storageFraction?"),
    ] {
        let warnings = plan(&format!("executor.memory=1g {words}")).unwrap().warnings;
        assert!(matches!(&warnings[..], [only] if only.contains(warning)), "{warnings:?}");
    }

    let swallowed = "spark.executor.memory 1g\nspark.local.dir D:\\\nspark.memory.fraction 0.1";
    let warning = &plan_file(swallowed).unwrap().warnings[0];
    assert!(warning.starts_with("spark.memory.fraction has no effect inside"), "{warning}");

    let builder = MemoryManager::builder().budget(MIB).memory_fraction(0.1).storage_fraction(0.1);
    assert_eq!(builder.policy(Elastic::default()).plan().unwrap().warnings.len(), 2);
}

#[test]
fn a_file_that_is_missing_or_over_the_limit_is_refused() {
    let padded = |len| {
        let mut bytes = b"spark.executor.memory 1g\n".to_vec();
        bytes.resize(len as usize, b'#');
        plan_file(bytes)
    };
    assert_eq!(padded(Settings::MAX_FILE_BYTES).unwrap().system.bytes, GIB);
    assert!(padded(Settings::MAX_FILE_BYTES + 1).unwrap_err().to_string().contains("1 MiB"));

    let missing = Settings::from_file("no-such-folder/spark.conf").unwrap_err();
    assert_eq!(missing.kind(), Kind::File);
    assert!(missing.to_string().contains("spark.conf"));
}

#[test]
fn arbitrary_bytes_give_a_plan_that_adds_up_or_an_error_on_one_line() {
    let pieces = "spark.executor.memory |spark.testing.memory=|spark.memory.fraction:|\
                  spark.testing.reservedMemory |spark.memory.useLegacyMode true\n|\n|\n|\r|\\|\\u|\
                  #|\"|0|1|9|.5|g|p|9223372036854775807|é|\u{feff}| ";
    let pieces: Vec<_> = pieces.split('|').collect();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..3000 {
        let mut bytes = b"spark.executor.memory 1g\n".to_vec();
        for _ in 0..random.u8(..16) {
            match random.u8(..8) {
                0 => bytes.push(random.u8(..)),
                _ => bytes.extend(random.choice(&pieces).unwrap().bytes()),
            }
        }
        match plan_file(&bytes) {
            Ok(Plan { system, reserved, user, heap, .. }) => {
                assert_eq!(system.bytes, reserved.bytes + user.bytes + heap.budget.bytes);
            }
            Err(error) => assert!(!error.to_string().contains(char::is_control), "{error}"),
        }
    }
}
