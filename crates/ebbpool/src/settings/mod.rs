//! Spark's keys and their values, as they were given.

mod entry;
mod error;
#[cfg(feature = "settings-file")]
mod file;
mod key;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

pub(crate) use self::entry::Entry;
use self::entry::Label;
pub use self::error::{SettingsError, SettingsErrorKind};
pub(crate) use self::key::Key;

/// Spark's memory settings, for [`ManagerBuilder::settings`](crate::ManagerBuilder::settings).
///
/// Keys and units may be in any letter case, a value may be quoted or end in a `#` comment, and
/// the last value of a key wins. Other keys may hold anything; those that look as if they size
/// memory get a warning in the [`Plan`](crate::Plan).
///
/// ```
/// use ebbpool::{MemoryManager, Settings};
///
/// let mut settings = Settings::new();
/// settings.set("spark.executor.memory", "1g").set("spark.memory.storageFraction", "0.25");
///
/// let plan = MemoryManager::builder().settings(settings).plan()?;
/// assert_eq!(plan.heap.budget.bytes, 455_501_414);
/// assert_eq!(plan.heap.protected.bytes, 455_501_414 / 4);
/// # Ok::<(), ebbpool::SettingsError>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Settings {
    entries: BTreeMap<Key, Entry>,
    /// Warnings about keys that ebbpool does not read, by key, so that each is given once.
    strays: BTreeMap<String, String>,
}

impl Settings {
    /// No settings: Spark's defaults, on the memory that this process may use.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets one of Spark's keys, as `--conf KEY=VALUE` does.
    pub fn set(&mut self, key: &str, value: &str) -> &mut Self {
        self.record(key, value, None);
        self
    }

    /// Sets `key` for a builder method; messages about it say `name`.
    pub(crate) fn set_as(&mut self, key: Key, name: &str, value: impl Display) {
        let label = Label { name: name.to_owned(), place: None };
        self.entries.insert(key, Entry { label, value: value.to_string() });
    }

    pub(crate) fn get(&self, key: Key) -> Option<&Entry> {
        self.entries.get(&key)
    }

    /// Whether a builder method has set `key`.
    pub(crate) fn is_from_builder(&self, key: Key) -> bool {
        self.get(key).is_some_and(|entry| entry.label.name != key.name())
    }

    /// Whether Spark would run tasks in the driver: the master is `local`, or such as `local[4]`.
    pub(crate) fn is_local_mode(&self) -> bool {
        let master = self.get(Key::MASTER).map(|entry| entry.value.to_ascii_lowercase());
        master.is_some_and(|master| master == "local" || master.starts_with("local["))
    }

    /// Takes from `others` whatever is not set here.
    pub(crate) fn fall_back_on(&mut self, mut others: Self) {
        others.entries.append(&mut self.entries);
        others.strays.append(&mut self.strays);
        *self = others;
    }

    pub(crate) fn stray_warnings(&self) -> impl Iterator<Item = String> {
        self.strays.values().cloned()
    }

    fn record(&mut self, name: &str, value: &str, place: Option<(Arc<Path>, usize)>) {
        let name = unquote(name);
        if let Some(key) = Key::named(name) {
            let value = unquote(value.split_once('#').map_or(value, |(value, _comment)| value));
            let label = Label { name: key.name().to_owned(), place };
            self.entries.insert(key, Entry { label, value: value.to_owned() });
            return;
        }

        let label = Label { name: name.to_owned(), place };
        let warning = if let Some(key) = Key::resembling(name) {
            format!("{label} has no effect; did you mean {}?", key.name())
        } else if let Some(key) = Key::inside(value) {
            // Often a Windows path that ends in a backslash, which joins the next line to it.
            format!("{} has no effect inside the value of {label}", key.name())
        } else if key::is_about_memory(name) {
            format!("{label} has no effect: it is not one of the keys that size the budget")
        } else {
            return;
        };
        self.strays.insert(label.name, warning);
    }
}

impl<K: AsRef<str>, V: AsRef<str>> Extend<(K, V)> for Settings {
    fn extend<I: IntoIterator<Item = (K, V)>>(&mut self, pairs: I) {
        for (key, value) in pairs {
            self.set(key.as_ref(), value.as_ref());
        }
    }
}

impl<K: AsRef<str>, V: AsRef<str>> FromIterator<(K, V)> for Settings {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        let mut settings = Self::new();
        settings.extend(pairs);
        settings
    }
}

fn unquote(text: &str) -> &str {
    let text = text.trim();
    [('"', '"'), ('\'', '\''), ('“', '”'), ('‘', '’')]
        .into_iter()
        .find_map(|(open, close)| text.strip_prefix(open)?.strip_suffix(close))
        .map_or(text, str::trim)
}
