use std::fmt;

use crate::stats::{ByteSize, ProcessUsage};

/// The figures behind a task's being stopped for the sake of its process.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Overrun {
    /// The process, at that moment.
    pub process: ProcessUsage,
    /// What the task had reserved.
    pub held: u64,
    /// The unreported bytes that were put down to it.
    pub unreported: u64,
    /// What its next step might have allocated, if it was stopped before that step.
    pub step: u64,
}

impl Overrun {
    pub(super) fn describe(&self, task: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ProcessUsage { limit, used, unreported, .. } = self.process;
        let [limit, used, unreported, held] = [limit, used, unreported, self.held].map(ByteSize);
        write!(
            f,
            "task {task:?} was stopped to keep the process within its limit of {limit}. The process \
             used {used}, of which {unreported} was unreported. The task had reserved {held}"
        )?;
        if self.unreported > 0 {
            write!(f, " and allocated about {} more", ByteSize(self.unreported))?;
        }
        if self.step > 0 {
            write!(f, ", and its next step might have taken another {}", ByteSize(self.step))?;
        }
        f.write_str(". Make it keep less in memory, or raise the limit")
    }
}
