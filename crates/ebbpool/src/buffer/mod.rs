//! Real memory that is reserved before it is allocated.

mod backing;

use std::ops::{Deref, DerefMut};
use std::{fmt, io};

use ebbpool_pool::{Error, Reservation};

use self::backing::Backing;

/// A growable byte buffer that reserves before it allocates.
///
/// With a reservation from the heap pool it is a `Vec`. With one from the off-heap pool it is
/// anonymous pages, which go back to the operating system as soon as they are freed.
///
/// Its whole capacity is charged. Growing moves the bytes, and both copies are charged during the
/// move, so [`reserve`](Self::reserve) a buffer that is to fill most of a task's share in one step.
///
/// ```
/// use ebbpool::{Buffer, MIB, MemoryManager};
///
/// let manager = MemoryManager::builder().budget(MIB).off_heap(MIB).build()?;
/// let mut rows = Buffer::new(manager.off_heap().task("query").reservation("rows"));
/// rows.extend_from_slice(b"a row")?;
/// assert_eq!(manager.off_heap().usage().execution, rows.capacity() as u64);
///
/// assert!(rows.try_reserve(2 << 20).is_err());
/// assert_eq!(&rows[..], b"a row");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Buffer {
    // Dropped in this order, so the memory is gone before the budget hands it out again.
    backing: Backing,
    reservation: Reservation,
}

/// Why a [`Buffer`] could not grow. The buffer is unchanged.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BufferError {
    /// The pool refused the memory.
    #[error(transparent)]
    Refused(#[from] Error),
    /// The pool granted the memory but the system did not.
    #[error("the system cannot allocate {bytes} B that the budget allows; lower the budget")]
    Allocation {
        /// The capacity that was asked for.
        bytes: usize,
        /// What the system said.
        source: io::Error,
    },
}

impl Buffer {
    /// An empty buffer that charges `reservation`, starting with any bytes that it holds already.
    pub fn new(reservation: Reservation) -> Self {
        Self { backing: Backing::EMPTY, reservation }
    }

    /// The bytes that it can hold without growing.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.backing.capacity()
    }

    /// Makes room for `additional` more bytes. Like [`Reservation::grow`], it may spill and wait.
    ///
    /// The capacity doubles if that is to be had at once, and otherwise grows by at least an eighth.
    ///
    /// # Errors
    ///
    /// If the pool or the system refuses the memory.
    #[inline]
    pub fn reserve(&mut self, additional: usize) -> Result<(), BufferError> {
        self.make_room(additional, Reservation::grow)
    }

    /// As [`reserve`](Self::reserve), but like [`Reservation::try_grow`] it never waits.
    ///
    /// # Errors
    ///
    /// If the pool or the system refuses the memory.
    #[inline]
    pub fn try_reserve(&mut self, additional: usize) -> Result<(), BufferError> {
        self.make_room(additional, Reservation::try_grow)
    }

    /// As [`reserve`](Self::reserve), on any executor. Dropping the future changes nothing.
    ///
    /// # Errors
    ///
    /// If the pool or the system refuses the memory.
    pub async fn reserve_async(&mut self, additional: usize) -> Result<(), BufferError> {
        if self.has_room(additional) {
            return Ok(());
        }
        let held = self.reservation.size();
        let capacity = self.next_capacity(additional);
        self.reservation.grow_async(self.lack(capacity)).await?;
        self.move_to(capacity, held)
    }

    /// Appends `bytes`, after making room as [`reserve`](Self::reserve) does.
    ///
    /// # Errors
    ///
    /// If the pool or the system refuses the memory.
    #[inline]
    pub fn extend_from_slice(&mut self, bytes: &[u8]) -> Result<(), BufferError> {
        self.reserve(bytes.len())?;
        self.backing.extend(bytes);
        Ok(())
    }

    /// Sets the length, filling with `value`, after making room as [`reserve`](Self::reserve) does.
    ///
    /// # Errors
    ///
    /// If the pool or the system refuses the memory.
    pub fn resize(&mut self, len: usize, value: u8) -> Result<(), BufferError> {
        self.reserve(len.saturating_sub(self.len()))?;
        self.backing.resize(len, value);
        Ok(())
    }

    /// Keeps at most `len` bytes, and all of the capacity.
    pub fn truncate(&mut self, len: usize) {
        self.backing.resize(len.min(self.len()), 0);
    }

    /// Empties the buffer and keeps its capacity.
    pub fn clear(&mut self) {
        self.truncate(0);
    }

    /// Empties the buffer and gives all of its memory back. It can be used again.
    pub fn free(&mut self) {
        self.backing = Backing::EMPTY;
        self.reservation.free();
    }

    #[inline]
    fn has_room(&self, additional: usize) -> bool {
        additional <= self.capacity() - self.len()
    }

    #[inline]
    fn make_room(&mut self, additional: usize, grow: Grow) -> Result<(), BufferError> {
        if self.has_room(additional) { Ok(()) } else { self.grow(additional, grow) }
    }

    #[cold]
    fn grow(&mut self, additional: usize, grow: Grow) -> Result<(), BufferError> {
        let held = self.reservation.size();
        let capacity = self.next_capacity(additional);
        let lack = self.lack(capacity);
        grow(&mut self.reservation, lack)?;
        self.move_to(capacity, held)
    }

    /// Chooses a capacity with room for `additional` bytes. If that is double, it is reserved.
    fn next_capacity(&mut self, additional: usize) -> usize {
        let now = self.capacity();
        let least = self.len().saturating_add(additional).max(now + now / 8);
        if least < 2 * now && self.reservation.try_grow(self.lack(2 * now)).is_ok() {
            return 2 * now;
        }
        Backing::rounded(self.reservation.mode(), least)
    }

    /// How far the reservation is from covering both the present memory and `capacity` more.
    fn lack(&self, capacity: usize) -> u64 {
        (self.capacity().saturating_add(capacity) as u64).saturating_sub(self.reservation.size())
    }

    /// Moves into new memory, and then keeps only that or what was `held` before, if that is more.
    fn move_to(&mut self, capacity: usize, held: u64) -> Result<(), BufferError> {
        let moved = Backing::allocate(self.reservation.mode(), capacity).map(|mut larger| {
            larger.extend(self);
            self.backing = larger;
        });
        let kept = held.max(if moved.is_ok() { capacity as u64 } else { 0 });
        self.reservation.shrink(self.reservation.size() - kept);
        moved.map_err(|source| BufferError::Allocation { bytes: capacity, source })
    }
}

type Grow = fn(&mut Reservation, u64) -> Result<(), Error>;

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.backing.as_slice()
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        self.backing.as_mut_slice()
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

/// A refusal is an error of kind [`OutOfMemory`](io::ErrorKind::OutOfMemory) that holds a
/// [`BufferError`].
impl io::Write for Buffer {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let extended = self.extend_from_slice(bytes);
        extended.map(|()| bytes.len()).map_err(|e| io::Error::new(io::ErrorKind::OutOfMemory, e))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("len", &self.len())
            .field("capacity", &self.capacity())
            .field("reservation", &self.reservation)
            .finish()
    }
}
