//! Why settings were refused.

/// Settings that cannot size a memory manager. The message names the setting and the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct SettingsError {
    kind: SettingsErrorKind,
    message: String,
}

/// What is wrong with some settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SettingsErrorKind {
    /// The settings file cannot be read, or is too large.
    File,
    /// A value is malformed or out of range.
    BadValue,
    /// System memory is below its minimum.
    SystemMemory,
    /// `spark.executor.memory` is below its minimum.
    ExecutorMemory,
    /// Off-heap memory is enabled but has no size.
    OffHeapSize,
}

impl SettingsError {
    pub(crate) fn new(kind: SettingsErrorKind, message: String) -> Self {
        Self { kind, message }
    }

    /// What is wrong.
    pub fn kind(&self) -> SettingsErrorKind {
        self.kind
    }
}
