//! Time, counted in inserts and hits.

/// A moment. The count wraps, so a block left alone for 2³² requests looks young again for a
/// while, which can cost hits and nothing else.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Time(u32);

impl Time {
    #[inline]
    pub(crate) fn tick(&mut self) {
        self.0 = self.0.wrapping_add(1);
    }

    #[inline]
    pub(crate) fn since(self, earlier: Self) -> u32 {
        self.0.wrapping_sub(earlier.0)
    }
}
