//! Streaming a long range through the cache, such as a partition of a CSV file.

use std::ops::Range;

use bytes::{Buf, Bytes};
use datafusion::object_store::{Error, GetResultPayload};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};

use super::blocks::Blocks;
use super::objects::Failure;
use super::ranges::Reader;

/// A stream holds one chunk, which is smaller in a small budget.
const CHUNK_BYTES: Range<u64> = (64 << 10)..(1 << 20);

/// The length of a chunk. A longer range is streamed.
pub(super) fn chunk_bytes(blocks: &Blocks) -> u64 {
    (blocks.largest() / 16).clamp(CHUNK_BYTES.start, CHUNK_BYTES.end)
}

/// The chunks of a range. Each is a block of the cache, and a run of missing ones is one request.
pub(super) struct Chunks {
    reader: Reader,
    chunk_bytes: u64,
    unread: Range<u64>,
    body: Option<Body>,
}

/// A response that is being read.
struct Body {
    pieces: BoxStream<'static, Result<Bytes, Error>>,
    piece: Bytes,
    end: u64,
}

impl Chunks {
    /// `range` lies within the object.
    pub(super) fn new(reader: Reader, range: Range<u64>) -> Self {
        Self { chunk_bytes: chunk_bytes(&reader.blocks), reader, unread: range, body: None }
    }

    pub(super) async fn next(&mut self) -> Result<Option<Bytes>, Failure> {
        let Some(chunk) = self.remaining().next() else { return Ok(None) };
        let Reader { blocks, object, .. } = &self.reader;
        let cached = if self.body.is_none() { blocks.get(object, &chunk) } else { None };
        let bytes = match cached {
            Some(bytes) => bytes,
            None => self.fetch(&chunk).await?,
        };
        self.unread.start = chunk.end;
        Ok(Some(bytes))
    }

    fn remaining(&self) -> impl Iterator<Item = Range<u64>> + use<> {
        let (length, end) = (self.chunk_bytes, self.unread.end);
        self.unread.clone().step_by(length as usize).map(move |at| at..end.min(at + length))
    }

    async fn fetch(&mut self, chunk: &Range<u64>) -> Result<Bytes, Failure> {
        let length = chunk.end - chunk.start;
        let charge = self.reader.blocks.charge(&self.reader.object, chunk, length);
        let mut body = match self.body.take() {
            Some(body) => body,
            None => self.request(chunk).await?,
        };
        let bytes = body.take(length as usize).await?;
        self.body = Some(body).filter(|body| chunk.end < body.end);
        Ok(self.reader.blocks.keep(&self.reader.object, chunk, bytes, charge))
    }

    /// Asks for `first` and the missing chunks that follow it.
    async fn request(&mut self, first: &Range<u64>) -> Result<Body, Failure> {
        let Reader { store, blocks, object, .. } = &self.reader;
        let cached = self.remaining().skip(1).find(|chunk| blocks.contains(object, chunk));
        let mut end = cached.map_or(self.unread.end, |chunk| chunk.start);
        let mut response = object.get(&**store, self.reader.options(first.start..end)).await?;
        let pieces = if let GetResultPayload::File(..) = response.payload {
            // As a stream, a file comes in small pieces that each cost a change of thread.
            (response.range, end) = (first.clone(), first.end);
            stream::once(response.bytes()).boxed()
        } else {
            response.into_stream()
        };
        Ok(Body { pieces, piece: Bytes::new(), end })
    }
}

impl Body {
    async fn take(&mut self, length: usize) -> Result<Bytes, Error> {
        let mut bytes = Vec::with_capacity(length);
        while bytes.len() < length {
            if self.piece.is_empty() {
                self.piece = self.pieces.try_next().await?.ok_or_else(|| Error::Generic {
                    store: "CachedStore",
                    source: "a response ended before its range did".into(),
                })?;
            }
            let taken = self.piece.len().min(length - bytes.len());
            bytes.extend_from_slice(&self.piece[..taken]);
            self.piece.advance(taken);
        }
        Ok(bytes.into())
    }
}
