//! What a scan learns about the input, and the sort is planned from.

use memchr::{memchr, memchr_iter, memrchr};

/// Lines up to this long are not measured, which lets a scan step over many at once.
const SHORT_LINE: u64 = 128;

/// Statistics of some lines of text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Census {
    pub(super) lines: u64,
    /// Upper bounds on the two longest lines, newlines included; the longer comes first.
    pub(super) longest: [u64; 2],
    /// The bytes since the last newline.
    unfinished: u64,
}

impl Census {
    pub(super) fn new() -> Self {
        Self { lines: 0, longest: [SHORT_LINE; 2], unfinished: 0 }
    }

    /// Takes in the next piece of the text, which may start and end anywhere.
    pub(super) fn add(&mut self, mut text: &[u8]) {
        self.lines += count_lines(text) as u64;
        while let Some(at) = memchr(b'\n', text) {
            let len = std::mem::take(&mut self.unfinished) + at as u64 + 1;
            let [first, second] = self.longest;
            self.longest = [first.max(len), second.max(first.min(len))];
            text = &text[at + 1..];
            while let Some(at) = memrchr(b'\n', &text[..text.len().min(second as usize)]) {
                text = &text[at + 1..];
            }
        }
        self.unfinished += text.len() as u64;
    }
}

pub(super) fn count_lines(text: &[u8]) -> usize {
    memchr_iter(b'\n', text).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_lines_are_found_wherever_the_text_is_cut() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..200 {
            let mut lens: Vec<_> =
                (0..40).map(|_| 1 + (random.usize(..900) >> random.u8(..8))).collect();
            let text: String = lens.iter().map(|len| "x".repeat(len - 1) + "\n").collect();
            let mut census = Census::new();
            text.as_bytes().chunks(random.usize(1..3000)).for_each(|piece| census.add(piece));

            lens.sort_by(|a, b| b.cmp(a));
            assert_eq!(census.lines, 40);
            assert_eq!(census.longest, [lens[0], lens[1]].map(|len| SHORT_LINE.max(len as u64)));
        }
    }
}
