//! Why a block could not be stored or brought back.

use std::any::Any;
use std::error::Error;
use std::{fmt, io};

use ebbpool_pool::BoxError;

/// Why a block could not be stored or brought back.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CacheError {
    /// The budget has no room for it.
    #[error(transparent)]
    Memory(#[from] ebbpool_pool::Error),
    /// The disk has no room for it, failed, or gave back damaged bytes.
    #[error(transparent)]
    Disk(#[from] ebbpool_disk::Error),
    /// The codec failed or panicked.
    #[error("the cache's codec failed: {0}; compute the block again")]
    Codec(BoxError),
    /// Its storage level needs a disk, and the cache has none.
    #[error("this storage level needs a disk; give the cache one with `CacheBuilder::disk`")]
    NoDisk,
}

/// A refused insert. The cache is as it was, and the value is in here.
#[derive(thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct InsertError<V> {
    /// The value that was not stored.
    pub value: V,
    /// Why not.
    pub error: CacheError,
}

impl<V> InsertError<V> {
    pub(crate) fn new(value: V, error: impl Into<CacheError>) -> Self {
        Self { value, error: error.into() }
    }
}

impl<V> fmt::Debug for InsertError<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InsertError").field("error", &self.error).finish_non_exhaustive()
    }
}

/// Why [`Cache::get_or_load`](crate::Cache::get_or_load) has no block to give.
pub enum LoadError<V, E> {
    /// This call's loader failed.
    Loader(E),
    /// There was no room to load the block, so the loader did not run.
    NotLoaded(CacheError),
    /// The loader ran, but there was no room for its value.
    NotStored(InsertError<V>),
}

impl<V, E: fmt::Debug> fmt::Debug for LoadError<V, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Loader(error) => f.debug_tuple("Loader").field(error).finish(),
            Self::NotLoaded(error) => f.debug_tuple("NotLoaded").field(error).finish(),
            Self::NotStored(error) => f.debug_tuple("NotStored").field(error).finish(),
        }
    }
}

impl<V, E: fmt::Display> fmt::Display for LoadError<V, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Loader(error) => write!(f, "the block's loader failed: {error}"),
            Self::NotLoaded(error) => error.fmt(f),
            Self::NotStored(error) => error.fmt(f),
        }
    }
}

/// [`source`](Error::source) is the [`CacheError`], or else the loader's error if that is an
/// [`io::Error`] or a boxed error. Match on [`Loader`](Self::Loader) for any other type.
impl<V, E: fmt::Debug + fmt::Display + 'static> Error for LoadError<V, E> {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        match self {
            Self::Loader(error) => as_error(error),
            Self::NotLoaded(error) | Self::NotStored(InsertError { error, .. }) => Some(error),
        }
    }
}

/// A user's error as a trait object, if it is of a type that we know.
///
/// Requiring `E: Error` instead would shut out boxed errors, `anyhow::Error` and `String`.
pub(crate) fn as_error(error: &dyn Any) -> Option<&(dyn Error + 'static)> {
    (error.downcast_ref::<io::Error>().map(|error| error as _))
        .or_else(|| error.downcast_ref::<BoxError>().map(|error| &**error as _))
        .or_else(|| error.downcast_ref::<Box<dyn Error>>().map(|error| &**error))
}
