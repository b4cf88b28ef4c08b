//! Errors, and the sentences that explain them.

mod overrun;
mod refusal;

use std::any::Any;
use std::fmt;

use compact_str::CompactString;
pub use overrun::Overrun;
pub(crate) use refusal::{PoolReport, Refusal, Requester};

use crate::stats::Holder;

/// Any error, as an operator's spill or a cache's codec reports it.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// What went wrong, by what the caller can do about it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request is larger than its whole region: split it, or raise the budget.
    OverBudget,
    /// The task would pass its own limit: spill, or raise the limit.
    OverLimit,
    /// The task would pass the cap that the policy sets: spill, or run fewer tasks.
    OverCap,
    /// Others hold the memory, and this call does not wait: spill, or try later.
    Exhausted,
    /// `try_acquire` would have had to wait.
    WouldBlock,
    /// The deadline passed.
    Timeout,
    /// Only requests that were waiting too held what it needed: release this task's memory, and
    /// run it again.
    Deadlock,
    /// The task was cancelled.
    Cancelled,
    /// The task would take the process past its limit: drop what it holds, and raise the limit
    /// or make the task keep less.
    OverProcessLimit,
    /// Only the caller's own operator is left to spill: do so, and grow again.
    SpillRequested,
    /// The operator's [`Spill`](crate::Spill) failed or panicked; the source says how.
    SpillFailed,
    /// An argument or a setting is out of range.
    Invalid,
}

/// A refused request, a failed spill or a bad argument.
///
/// A refusal displays who asked for how much, the bound that it met, the largest holders and the
/// remedy. Calls that do not wait look the holders up only when they are first read, so that a
/// refusal that is simply handled stays cheap.
pub struct Error(Box<Inner>);

struct Inner {
    kind: ErrorKind,
    cause: Cause,
    /// What the failed call was given, on its way back to the caller.
    returned: Option<Box<dyn Any + Send + Sync>>,
}

enum Cause {
    Refusal(Refusal),
    Spill {
        consumer: CompactString,
        source: BoxError,
    },
    /// The operator was still being spilled at the deadline.
    Locked(CompactString),
    /// The task may not go on: it was cancelled, or stopped for the sake of its process.
    Stopped(CompactString, Option<Overrun>),
    Argument(String),
}

impl Error {
    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The bytes that were asked for, if this is a refusal.
    pub fn requested(&self) -> Option<u64> {
        self.as_refusal().map(|refusal| refusal.bytes)
    }

    /// The few reservations and caches that hold the most, largest first, if this is a refusal.
    pub fn holders(&self) -> &[Holder] {
        self.as_refusal().map_or(&[], Refusal::holders)
    }

    fn new(kind: ErrorKind, cause: Cause) -> Self {
        Self(Box::new(Inner { kind, cause, returned: None }))
    }

    pub(crate) fn refusal(kind: ErrorKind, refusal: Refusal) -> Self {
        Self::new(kind, Cause::Refusal(refusal))
    }

    pub(crate) fn spill_failed(consumer: CompactString, source: BoxError) -> Self {
        Self::new(ErrorKind::SpillFailed, Cause::Spill { consumer, source })
    }

    pub(crate) fn still_spilling(consumer: CompactString) -> Self {
        Self::new(ErrorKind::Timeout, Cause::Locked(consumer))
    }

    pub(crate) fn stopped(task: &str, overrun: Option<Overrun>) -> Self {
        let kind = overrun.map_or(ErrorKind::Cancelled, |_| ErrorKind::OverProcessLimit);
        Self::new(kind, Cause::Stopped(task.into(), overrun))
    }

    pub(crate) fn invalid(message: String) -> Self {
        Self::new(ErrorKind::Invalid, Cause::Argument(message))
    }

    pub(crate) fn returning(mut self, value: impl Any + Send + Sync) -> Self {
        self.0.returned = Some(Box::new(value));
        self
    }

    pub(crate) fn take_returned<T: Any>(&mut self) -> Option<T> {
        let value = self.0.returned.take_if(|value| value.is::<T>())?;
        value.downcast().ok().map(|value| *value)
    }

    /// Reports a caller's bug.
    #[cold]
    #[track_caller]
    pub(crate) fn raise(self) -> ! {
        panic!("{self}")
    }

    fn as_refusal(&self) -> Option<&Refusal> {
        match &self.0.cause {
            Cause::Refusal(refusal) => Some(refusal),
            _ => None,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0.cause {
            Cause::Refusal(refusal) => refusal.describe(self.kind(), f),
            Cause::Spill { consumer, source } => {
                write!(f, "{consumer:?} could not spill: {source}")
            }
            Cause::Locked(consumer) => write!(
                f,
                "{consumer:?} could not be locked, because its spill was still under way at the \
                 deadline. Allow more time, or make the spill faster"
            ),
            Cause::Stopped(task, Some(overrun)) => overrun.describe(task, f),
            Cause::Stopped(task, None) => write!(
                f,
                "task {task:?} has been cancelled. Drop its reservations to free their memory"
            ),
            Cause::Argument(message) => f.write_str(message),
        }
    }
}

/// The message too, since `unwrap` and an error from `main` print this form.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match &self.0.cause {
            Cause::Spill { source, .. } => Some(&**source),
            _ => None,
        }
    }
}

impl From<Error> for std::io::Error {
    fn from(error: Error) -> Self {
        use std::io::ErrorKind as Io;
        let kind = match error.kind() {
            ErrorKind::Timeout => Io::TimedOut,
            ErrorKind::WouldBlock => Io::WouldBlock,
            ErrorKind::Invalid => Io::InvalidInput,
            ErrorKind::Cancelled | ErrorKind::SpillFailed => Io::Other,
            _ => Io::OutOfMemory,
        };
        Self::new(kind, error)
    }
}
