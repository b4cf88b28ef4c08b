//! One setting as it was written, and its meaning as a size, a fraction or a switch.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use super::error::{SettingsError, SettingsErrorKind};
use crate::size::parse_size_in;

/// The text of one setting. It is parsed only when it is needed, as Spark's are, so a bad value
/// that a later one replaces does no harm.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub(super) label: Label,
    pub(super) value: String,
}

/// What the user called a setting, and where.
#[derive(Clone, Debug)]
pub(crate) struct Label {
    pub(super) name: String,
    pub(super) place: Option<(Arc<Path>, usize)>,
}

impl Entry {
    pub(crate) fn label(&self) -> &Label {
        &self.label
    }

    /// The value in bytes, where a bare number counts `unit`s.
    pub(crate) fn size(&self, unit: u64) -> Result<u64, SettingsError> {
        parse_size_in(&self.value, unit).map_err(|error| self.reject(error))
    }

    /// The value as a number from 0 to 1.
    pub(crate) fn fraction(&self) -> Result<f64, SettingsError> {
        // Java reads `0.6f` and `0.6d` as numbers.
        let number = self.value.strip_suffix(['f', 'F', 'd', 'D']).unwrap_or(&self.value);
        match number.parse() {
            Ok(fraction) if (0.0..=1.0).contains(&fraction) => Ok(fraction),
            _ => Err(self.reject("write a number from 0 to 1 with a decimal point, such as 0.6")),
        }
    }

    pub(crate) fn switch(&self) -> Result<bool, SettingsError> {
        self.value.to_ascii_lowercase().parse().map_err(|_| self.reject("write true or false"))
    }

    pub(crate) fn reject(&self, remedy: impl fmt::Display) -> SettingsError {
        let message = format!("{} cannot be \"{}\": {remedy}", self.label, Excerpt(&self.value));
        SettingsError::new(SettingsErrorKind::BadValue, message)
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} = {}", self.label.name, Excerpt(&self.value))?;
        self.label.write_place(f)
    }
}

impl Label {
    fn write_place(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.place {
            Some((path, line)) => write!(f, " ({}, line {line})", path.display()),
            None => Ok(()),
        }
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", Excerpt(&self.name))?;
        self.write_place(f)
    }
}

/// A user's text made fit for a message: short, and without control characters.
struct Excerpt<'a>(&'a str);

impl fmt::Display for Excerpt<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let end = self.0.floor_char_boundary(80);
        let more = if end < self.0.len() { "..." } else { "" };
        write!(f, "{}{more}", self.0[..end].escape_debug())
    }
}
