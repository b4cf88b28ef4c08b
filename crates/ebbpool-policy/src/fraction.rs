/// A fraction that is not at least 0 and below 1.
#[derive(Debug, Clone, Copy, PartialEq, thiserror::Error)]
#[error("the {name} is {value}; use a number that is at least 0 and below 1")]
pub struct FractionError {
    name: &'static str,
    value: f64,
}

/// A number that is at least 0 and below 1.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Fraction(f64);

impl Fraction {
    pub(crate) const HALF: Self = Self(0.5);
    pub(crate) const QUARTER: Self = Self(0.25);

    pub(crate) fn new(name: &'static str, value: f64) -> Result<Self, FractionError> {
        if (0.0..1.0).contains(&value) {
            Ok(Self(value))
        } else {
            Err(FractionError { name, value })
        }
    }

    /// The product as Spark takes it: in `f64`, truncated.
    pub(crate) fn of(self, bytes: u64) -> u64 {
        ((bytes as f64 * self.0) as u64).min(bytes)
    }
}

impl std::fmt::Debug for Fraction {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}
