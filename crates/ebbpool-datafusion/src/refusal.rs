//! Recognising an error that means that a query has run out of memory.

use datafusion::error::DataFusionError;

use crate::version;

/// The message of the refusal behind `error`, if there is one.
pub(crate) fn refusal(error: &DataFusionError) -> Option<&str> {
    match version::hidden_refusal(error).unwrap_or_else(|| error.find_root()) {
        DataFusionError::ResourcesExhausted(message) => Some(message),
        // A partial aggregation says so if it is refused while it has nothing to pass on.
        DataFusionError::Internal(message) if message.contains("ran out of memory") => {
            Some(message)
        }
        _ => None,
    }
}

/// Gives a refusal in any other form the one that callers look for.
pub(crate) fn normalise(error: DataFusionError) -> DataFusionError {
    let is_plain = matches!(error.find_root(), DataFusionError::ResourcesExhausted(_));
    match refusal(&error) {
        Some(message) if !is_plain => DataFusionError::ResourcesExhausted(message.to_owned()),
        _ => error,
    }
}
