use std::borrow::Cow;

use ebbpool_pool::BoxError;

/// Turns values into bytes for the disk, and back.
///
/// It runs with no lock held, on the thread that needs the memory or the block. An error or a
/// panic while a block is evicted loses that block and nothing else.
///
/// ```
/// # use std::borrow::Cow;
/// # use ebbpool_eviction::Codec;
/// # use ebbpool_pool::BoxError;
/// struct Utf8;
///
/// impl Codec<String> for Utf8 {
///     fn encode<'a>(&self, text: &'a String) -> Result<Cow<'a, [u8]>, BoxError> {
///         Ok(text.as_bytes().into())
///     }
///
///     fn decode(&self, bytes: Vec<u8>) -> Result<String, BoxError> {
///         Ok(String::from_utf8(bytes)?)
///     }
/// }
/// ```
pub trait Codec<V>: Send + Sync + 'static {
    /// The bytes to write. A value that is bytes already can lend them.
    ///
    /// # Errors
    ///
    /// If the value cannot be encoded.
    fn encode<'a>(&self, value: &'a V) -> Result<Cow<'a, [u8]>, BoxError>;

    /// The value again. `bytes` have passed their checksum, and the value is charged the weight
    /// that it had before.
    ///
    /// # Errors
    ///
    /// If the bytes cannot be decoded.
    fn decode(&self, bytes: Vec<u8>) -> Result<V, BoxError>;
}

/// The codec of values that are bytes, such as `Vec<u8>`, `Box<[u8]>` and `bytes::Bytes`.
#[derive(Debug, Clone, Copy, Default)]
pub struct RawBytes;

impl<V: AsRef<[u8]> + From<Vec<u8>>> Codec<V> for RawBytes {
    fn encode<'a>(&self, value: &'a V) -> Result<Cow<'a, [u8]>, BoxError> {
        Ok(value.as_ref().into())
    }

    fn decode(&self, bytes: Vec<u8>) -> Result<V, BoxError> {
        Ok(bytes.into())
    }
}
