//! Merging sorted streams of lines, with a tree of losers.

use std::hint::select_unpredictable;
use std::io;

/// The bytes of a line that a key holds. Its last byte is how many the line has, or 16 for more.
const KEY_BYTES: usize = 15;
/// The key of a cursor that has no more lines. No line has it.
const ENDED: u128 = u128::MAX;

/// A stream of lines in order.
pub(super) trait Cursor {
    /// Moves to the next line, the first on the first call. False at the end.
    fn advance(&mut self) -> io::Result<bool>;

    /// The current line, with its newline.
    fn line(&self) -> &[u8];
}

/// Hands the lines of all `cursors` to `emit`, in order.
pub(super) fn merge(
    cursors: &mut [impl Cursor],
    mut emit: impl FnMut(&[u8]) -> io::Result<()>,
) -> io::Result<()> {
    match cursors {
        [] => {}
        [only] => {
            while only.advance()? {
                emit(only.line())?;
            }
        }
        _ => {
            let losers = vec![Head { key: ENDED, cursor: 0 }; cursors.len()];
            let mut tree = Tree { cursors, losers };
            let mut winner = tree.fill(1)?;
            while winner.key != ENDED {
                emit(tree.cursors[winner.cursor].line())?;
                winner = tree.replace(winner.cursor)?;
            }
        }
    }
    Ok(())
}

/// A tournament. Node 1 is the final, the children of node `n` are `2n` and `2n + 1`, and the
/// cursors are the leaves. Each match keeps its loser, so the line that follows the winner has to
/// play only the matches on its own way up.
struct Tree<'a, C> {
    cursors: &'a mut [C],
    losers: Vec<Head>,
}

/// The current line of a cursor. Most matches need only its key.
#[derive(Clone, Copy)]
struct Head {
    key: u128,
    cursor: usize,
}

impl<C: Cursor> Tree<'_, C> {
    /// Plays every match under `node` for the first time, and returns the winner.
    fn fill(&mut self, node: usize) -> io::Result<Head> {
        if let Some(cursor) = node.checked_sub(self.cursors.len()) {
            return self.advance(cursor);
        }
        self.losers[node] = self.fill(2 * node)?;
        let challenger = self.fill(2 * node + 1)?;
        Ok(self.play(node, challenger))
    }

    /// Advances the last winner's cursor, and returns the new winner.
    #[inline]
    fn replace(&mut self, cursor: usize) -> io::Result<Head> {
        let mut winner = self.advance(cursor)?;
        let mut node = (self.cursors.len() + cursor) / 2;
        while node > 0 {
            winner = self.play(node, winner);
            node /= 2;
        }
        Ok(winner)
    }

    #[inline]
    fn play(&mut self, node: usize, challenger: Head) -> Head {
        let holder = self.losers[node];
        let holder_wins = if holder.key == challenger.key {
            usize::from(holder.key as u8) == KEY_BYTES + 1
                && self.past_key(holder) < self.past_key(challenger)
        } else {
            holder.key < challenger.key
        };
        self.losers[node] = select_unpredictable(holder_wins, challenger, holder);
        select_unpredictable(holder_wins, holder, challenger)
    }

    fn past_key(&self, head: Head) -> &[u8] {
        let line = self.cursors[head.cursor].line();
        &line[KEY_BYTES..line.len() - 1]
    }

    #[inline]
    fn advance(&mut self, cursor: usize) -> io::Result<Head> {
        let source = &mut self.cursors[cursor];
        Ok(Head { key: if source.advance()? { key(source.line()) } else { ENDED }, cursor })
    }
}

/// A number that orders as the first 15 bytes of `line` do, shorter before longer.
#[inline]
fn key(line: &[u8]) -> u128 {
    let bytes = &line[..line.len() - 1];
    match bytes.first_chunk() {
        Some(&first) => u128::from_be_bytes(first) & !0xff | 16,
        None => {
            let mut padded = [0; KEY_BYTES + 1];
            padded[..bytes.len()].copy_from_slice(bytes);
            u128::from_be_bytes(padded) | bytes.len() as u128
        }
    }
}
