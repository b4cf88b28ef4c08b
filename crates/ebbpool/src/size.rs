//! Sizes as people write them.

/// 1024 bytes.
pub const KIB: u64 = 1 << 10;
/// 1024 KiB.
pub const MIB: u64 = 1 << 20;
/// 1024 MiB.
pub const GIB: u64 = 1 << 30;

/// Why some text is not a size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ParseSizeError {
    /// It is not a whole number with an optional unit.
    #[error("write a whole number and a unit (b, k, m, g, t or p), such as 512m or 8g")]
    Malformed,
    /// The number has a decimal point or a comma, which people use in opposite senses.
    #[error("write a whole number with no point or comma, such as 1536m for 1.5g")]
    NotWhole,
    /// It is more than Spark's largest size, `i64::MAX` bytes.
    #[error("write a size below 8192p")]
    TooLarge,
}

/// Reads a size in Spark's notation. Units are powers of 1024 in any letter case (`64m`, `64MB`,
/// `64Mi` and `64 MiB` are the same), and a bare number is bytes.
///
/// ```
/// assert_eq!(ebbpool::parse_size("64m"), Ok(64 * ebbpool::MIB));
/// ```
///
/// # Errors
///
/// If `text` is not a whole number with an optional unit, or is more than `i64::MAX` bytes.
pub fn parse_size(text: &str) -> Result<u64, ParseSizeError> {
    parse_size_in(text, 1)
}

/// As [`parse_size`], but a bare number counts `bare_unit`s.
pub(crate) fn parse_size_in(text: &str, bare_unit: u64) -> Result<u64, ParseSizeError> {
    let text = text.trim().to_ascii_lowercase();
    let text = text.strip_prefix('+').unwrap_or(&text);
    let (digits, unit) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    let unit = match unit.trim_start().as_bytes() {
        [b'.' | b',', ..] => return Err(ParseSizeError::NotWhole),
        _ if digits.is_empty() => return Err(ParseSizeError::Malformed),
        [] => bare_unit,
        [b'b'] => 1,
        [prefix] | [prefix, b'b' | b'i'] | [prefix, b'i', b'b'] => {
            let index = b"kmgtp".iter().position(|known| known == prefix);
            1024 << (10 * index.ok_or(ParseSizeError::Malformed)?)
        }
        _ => return Err(ParseSizeError::Malformed),
    };
    let bytes = digits.parse::<u64>().ok().and_then(|count| count.checked_mul(unit));
    bytes.filter(|&bytes| i64::try_from(bytes).is_ok()).ok_or(ParseSizeError::TooLarge)
}
