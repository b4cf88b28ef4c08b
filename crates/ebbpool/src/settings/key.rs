//! The Spark keys that size a memory manager.

/// A Spark key that ebbpool reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key(&'static str);

impl Key {
    pub(crate) const EXECUTOR_MEMORY: Self = Self("spark.executor.memory");
    pub(crate) const DRIVER_MEMORY: Self = Self("spark.driver.memory");
    pub(crate) const MASTER: Self = Self("spark.master");
    pub(crate) const SYSTEM_MEMORY: Self = Self("spark.testing.memory");
    pub(crate) const RESERVED_MEMORY: Self = Self("spark.testing.reservedMemory");
    pub(crate) const TESTING: Self = Self("spark.testing");
    pub(crate) const MEMORY_FRACTION: Self = Self("spark.memory.fraction");
    pub(crate) const STORAGE_FRACTION: Self = Self("spark.memory.storageFraction");
    pub(crate) const OFF_HEAP_ENABLED: Self = Self("spark.memory.offHeap.enabled");
    pub(crate) const OFF_HEAP_SIZE: Self = Self("spark.memory.offHeap.size");
    pub(crate) const LEGACY_MODE: Self = Self("spark.memory.useLegacyMode");
    pub(crate) const LEGACY_EXECUTION: Self = Self("spark.shuffle.memoryFraction");
    pub(crate) const LEGACY_EXECUTION_SAFETY: Self = Self("spark.shuffle.safetyFraction");
    pub(crate) const LEGACY_STORAGE: Self = Self("spark.storage.memoryFraction");
    pub(crate) const LEGACY_STORAGE_SAFETY: Self = Self("spark.storage.safetyFraction");
    pub(crate) const LEGACY_UNROLL: Self = Self("spark.storage.unrollFraction");

    pub(crate) const UNIFIED_ONLY: [Self; 4] =
        [Self::RESERVED_MEMORY, Self::TESTING, Self::MEMORY_FRACTION, Self::STORAGE_FRACTION];

    pub(crate) const LEGACY_ONLY: [Self; 5] = [
        Self::LEGACY_EXECUTION,
        Self::LEGACY_EXECUTION_SAFETY,
        Self::LEGACY_STORAGE,
        Self::LEGACY_STORAGE_SAFETY,
        Self::LEGACY_UNROLL,
    ];

    const SHARED: [Self; 7] = [
        Self::EXECUTOR_MEMORY,
        Self::DRIVER_MEMORY,
        Self::MASTER,
        Self::SYSTEM_MEMORY,
        Self::OFF_HEAP_ENABLED,
        Self::OFF_HEAP_SIZE,
        Self::LEGACY_MODE,
    ];

    fn all() -> impl Iterator<Item = Self> {
        Self::SHARED.into_iter().chain(Self::UNIFIED_ONLY).chain(Self::LEGACY_ONLY)
    }

    pub(crate) fn name(self) -> &'static str {
        self.0
    }

    /// The key called `name`, in any letter case.
    pub(super) fn named(name: &str) -> Option<Self> {
        Self::all().find(|key| key.0.eq_ignore_ascii_case(name))
    }

    /// The key that `name` is a slip of the fingers away from, or that it names without `spark.`.
    pub(super) fn resembling(name: &str) -> Option<Self> {
        const TYPOS: usize = 2;
        let name = name.to_ascii_lowercase();
        Self::all()
            .filter(|key| key.0.len().abs_diff(name.len()) <= TYPOS)
            .find(|key| strsim::osa_distance(&key.0.to_ascii_lowercase(), &name) <= TYPOS)
            .or_else(|| Self::named(&format!("spark.{name}")))
    }

    /// A key that occurs somewhere in `text`.
    pub(super) fn inside(text: &str) -> Option<Self> {
        Self::all().find(|key| text.contains(key.0))
    }
}

/// Whether a key that ebbpool does not read sizes some memory, as `spark.executor.memoryOverhead` does.
pub(super) fn is_about_memory(name: &str) -> bool {
    name.to_ascii_lowercase()
        .split('.')
        .any(|word| word.starts_with("memory") || word.ends_with("memory") || word == "offheap")
}
