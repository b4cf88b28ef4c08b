//! Keeping a repartition that spills from hanging (#24883).
//!
//! The reader of an output waits on its oldest unfinished file, even for a batch that is in a newer
//! one. There is a newer one when two inputs spill at once, or after a write has failed.

use std::io::{self, Write};
use std::sync::{Arc, OnceLock};
use std::thread::{self, ThreadId};

use bytes::Bytes;
use datafusion::config::{ConfigNonZeroUsize, ConfigOptions};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::execution::{SpillFile, SpillWriter};
use ebbpool_sync::Mutex;
use futures::stream::BoxStream;

/// Finishes each file after one batch.
pub(super) fn close_each_file(options: &mut ConfigOptions) {
    let one_byte = ConfigNonZeroUsize::try_new(1).expect("1 is not 0");
    options.execution.max_spill_file_size_bytes = one_byte;
}

/// Lets one input at a time spill to an output, for a pool that cannot change the settings.
#[derive(Default)]
pub(crate) struct SpillTurns(Mutex<Vec<Turn>>);

/// A refused batch, which may still be being written.
struct Turn {
    consumer: usize,
    thread: ThreadId,
    task: Option<tokio::task::Id>,
}

impl SpillTurns {
    /// If not, the batch has to be granted as debt. It exists already.
    pub(crate) fn may_refuse(&self, consumer: &MemoryConsumer) -> bool {
        if !is_repartition(consumer) {
            return true;
        }
        let (thread, task) = (thread::current().id(), tokio::task::try_id());
        let mut turns = self.0.lock();
        // A batch is written straight after its refusal, so a thread or task that is back is done.
        turns.retain(|turn| turn.thread != thread && turn.task != task);
        let is_free = turns.iter().all(|turn| turn.consumer != consumer.id());
        if is_free {
            turns.push(Turn { consumer: consumer.id(), thread, task });
        }
        is_free
    }

    pub(crate) fn forget(&self, consumer: &MemoryConsumer) {
        if is_repartition(consumer) {
            self.0.lock().retain(|turn| turn.consumer != consumer.id());
        }
    }
}

fn is_repartition(consumer: &MemoryConsumer) -> bool {
    consumer.name().starts_with("RepartitionExec")
}

/// Makes a repartition's file report a failed write to its reader and not to its writer, which
/// would leave the file unfinished. The reader opens it only after its one batch is written.
pub(crate) fn guard_spill_file(file: Arc<dyn SpillFile>, description: &str) -> Arc<dyn SpillFile> {
    if description != "SpillPool" {
        return file;
    }
    Arc::new(FailsOnRead { file, failure: Failure::default() })
}

type Failure = Arc<OnceLock<Arc<DataFusionError>>>;

struct FailsOnRead {
    file: Arc<dyn SpillFile>,
    failure: Failure,
}

impl SpillFile for FailsOnRead {
    fn size(&self) -> Option<u64> {
        self.file.size()
    }

    fn read_stream(&self) -> Result<BoxStream<'static, Result<Bytes>>> {
        self.failure.get().map_or_else(|| self.file.read_stream(), |error| Err(error.into()))
    }

    fn open_writer(&self) -> Result<Box<dyn SpillWriter>> {
        let mut writer = Writer { inner: None, failure: Arc::clone(&self.failure) };
        match self.file.open_writer() {
            Ok(inner) => writer.inner = Some(inner),
            Err(error) => writer.fail(error),
        }
        Ok(Box::new(writer))
    }
}

struct Writer {
    /// `None` after a failure.
    inner: Option<Box<dyn SpillWriter>>,
    failure: Failure,
}

impl Writer {
    fn attempt(&mut self, call: impl FnOnce(&mut dyn SpillWriter) -> Result<()>) {
        if let Some(Err(error)) = self.inner.as_mut().map(|inner| call(&mut **inner)) {
            self.fail(error);
        }
    }

    fn fail(&mut self, error: DataFusionError) {
        self.inner = None;
        self.failure.get_or_init(|| Arc::new(error));
    }
}

impl Write for Writer {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.attempt(|inner| Ok(inner.write_all(data)?));
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.attempt(|inner| Ok(inner.flush()?));
        Ok(())
    }
}

impl SpillWriter for Writer {
    fn finish(&mut self) -> Result<()> {
        self.attempt(|inner| inner.finish());
        Ok(())
    }
}
